"""Images: finding them in folders, tables and Parquet files, and bringing them to one size."""
