"""A model's adapters and versions of its weights: the gateway copies them, and keeps workers in step."""
