"""Masks and noise. Nothing here knows of models or requests."""
