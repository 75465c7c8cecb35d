"""A worker's adapters and versions of the weights: it prepares what gateways want, and runs what is asked."""
