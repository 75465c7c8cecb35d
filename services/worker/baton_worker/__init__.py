"""What prefill and decode workers share: the socket, the main loop, heartbeats and versions."""
