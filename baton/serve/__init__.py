"""Starts and supervises the gateway and the workers."""
