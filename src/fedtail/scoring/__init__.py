"""From probabilities to decisions, counts, scores and their intervals."""
