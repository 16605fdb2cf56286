"""The formats that tables and reports are written in."""
