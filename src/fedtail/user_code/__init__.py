"""Parts and models that users wrote."""
