"""The prefill worker: it computes the KV of prompts, and sends it to decode workers."""
