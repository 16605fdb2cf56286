"""Networks. Every one is a backbone followed by a head."""
