"""Parts that change who shares a model."""
