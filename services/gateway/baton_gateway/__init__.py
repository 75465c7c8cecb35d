"""The gateway: it serves the HTTP API, tokenizes and detokenizes, and routes requests to workers."""
