"""The prefill worker: turns tokens into KV blocks and ships them."""
