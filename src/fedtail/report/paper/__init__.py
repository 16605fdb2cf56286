"""What authors need beside the report: a draft of the methods, and the reporting checklist."""
