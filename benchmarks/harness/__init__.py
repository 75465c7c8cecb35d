"""Checks Baton's scores in lm-evaluation-harness against those of the harness's `hf` back end."""
