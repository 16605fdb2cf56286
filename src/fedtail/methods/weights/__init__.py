"""Parts that weigh the clients' models."""
