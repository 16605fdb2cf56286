"""A fedtail run as a Flower app."""
