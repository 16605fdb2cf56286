"""Finished runs, read back from their folders and set against each other."""
