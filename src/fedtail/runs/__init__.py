"""One run or a comparison, from its spec to a finished folder."""
