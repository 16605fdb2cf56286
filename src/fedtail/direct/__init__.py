"""`direct`: a model that is solved from sums over the sites, with no rounds of training."""
