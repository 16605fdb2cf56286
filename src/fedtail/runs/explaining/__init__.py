"""What a finished run's model owes to each client and to each input."""
