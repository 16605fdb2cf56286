"""Totals under masks, and totals with noise: the sites' half and the server's."""
