"""Parts that replace cross-entropy."""
