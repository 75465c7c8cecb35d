"""The gateway's view of the workers: discovery, routing and failover. It handles tokens, never text."""
