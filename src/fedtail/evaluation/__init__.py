"""Scoring a model where the held-out samples are: the statistics, and reading their totals."""
