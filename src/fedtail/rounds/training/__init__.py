"""A client's local training: its batches, the gradient step, and the general trainer."""
