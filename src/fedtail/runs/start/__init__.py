"""What a server works out before round one, in a simulation or in a deployment."""
