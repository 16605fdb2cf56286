"""Fitting the fixed features of tables, images and signals from sums."""
