"""Methods, each a list of parts. One file holds one part; `names.py` is the table of them."""
