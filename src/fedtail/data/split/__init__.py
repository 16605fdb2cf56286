"""Each sample's side and client."""
