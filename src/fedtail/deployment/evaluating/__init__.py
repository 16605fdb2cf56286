"""`deploy evaluate`: scoring finished models on real sites' rows, with no training."""
