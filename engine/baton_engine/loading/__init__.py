"""Turns a model's folder and a worker's settings into a running engine."""
