"""Runs and comparisons: planning, executing, resuming, storing and scoring them."""
