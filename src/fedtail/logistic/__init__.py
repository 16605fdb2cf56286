"""Logistic regression by Newton's method on summed derivatives, with odds ratios."""
