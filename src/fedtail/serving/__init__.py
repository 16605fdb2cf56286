"""A saved model in use: predicting, evaluating and exporting."""
