"""From a model's folder and a worker's settings to a running engine."""
