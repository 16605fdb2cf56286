"""What the docs show of the results files."""
