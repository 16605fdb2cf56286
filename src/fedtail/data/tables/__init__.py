"""Tables: from files or DataFrames to cells of text, and from those to typed columns."""
