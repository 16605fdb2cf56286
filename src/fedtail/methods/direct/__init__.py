"""`direct`: a model fitted from sums alone."""
