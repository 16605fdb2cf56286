"""What `direct` does differently where a sample may have several labels."""
