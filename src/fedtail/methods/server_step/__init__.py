"""Parts that make the next global model from the clients' average."""
