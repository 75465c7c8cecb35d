"""Only what vLLM's example scripts import from this path."""
