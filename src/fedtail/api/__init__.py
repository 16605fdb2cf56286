"""What Python users and the command line both call."""
