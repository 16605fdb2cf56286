"""Parts that put the clients into clusters, and give each cluster a model."""
