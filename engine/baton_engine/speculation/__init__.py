"""Speculative decoding. A draft token is kept only if it equals the sampled token, so no bit changes."""
