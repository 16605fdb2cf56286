"""What several parts do with features: class means, and evenly spread directions."""
