"""Worker processes that share a list of tasks."""
