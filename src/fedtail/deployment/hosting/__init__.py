"""Putting a deployment on Flower: its files, keys, programs and connections."""
