"""Every stored format: run folders, checkpoints, models and comparisons."""
