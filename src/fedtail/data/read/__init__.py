"""Readers, which turn files and Python objects into a data set."""
