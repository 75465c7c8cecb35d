"""`/metrics`. The names are public. No label ever holds anything that a client sent."""
