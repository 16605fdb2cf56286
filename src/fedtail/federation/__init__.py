"""The round loop, the client's side of it, and what passes between them."""
