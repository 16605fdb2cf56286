"""Training a network in rounds of SGD: the loop, the clients, and the statistics between them."""
