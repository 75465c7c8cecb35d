"""The paged KV cache: the block pool, each sequence's block tables, and KV that arrives from elsewhere."""
