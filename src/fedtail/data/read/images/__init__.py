"""Images in folders, in Parquet files, or listed in a table."""
