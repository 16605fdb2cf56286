"""What runs at a site: its data, its conditions, and its replies."""
