"""Parts that drop clients from a round."""
