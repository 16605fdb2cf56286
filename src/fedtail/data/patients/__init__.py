"""Which samples are one patient's or copies of one record, and which text may be named."""
