"""The figures of a report. Each function gives a `Picture`, or None if there is nothing to draw."""
