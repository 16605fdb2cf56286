"""Looking at a table through summaries alone: its usual ranges, and what seems wrong with it."""
