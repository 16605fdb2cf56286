"""The pages that a deployment writes for the people at its sites."""
