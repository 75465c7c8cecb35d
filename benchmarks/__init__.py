"""Baton's speed, against other servers and against the machine's limit. See `python -m benchmarks --help`."""
