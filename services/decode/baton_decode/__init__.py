"""The decode worker: it checks the KV that prefill workers send, and generates every token."""
