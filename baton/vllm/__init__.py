"""Reads vLLM's command lines."""
