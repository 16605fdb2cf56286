"""Boosted trees for tables, grown from sums of gradients in a few dozen exchanges."""
