"""The Prometheus metrics. Their names are public, and no label holds anything that a client sent."""
