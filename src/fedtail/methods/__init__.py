"""Methods, each a list of parts. One file holds one part; `registry.py` is the table of them."""
