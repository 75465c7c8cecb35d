"""KV that outlives a worker: a folder of entries, keyed by the prefix cache's hash chain."""
