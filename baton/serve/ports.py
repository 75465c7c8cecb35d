"""Loopback ports for processes that are about to start."""

import socket


def free_ports(count: int) -> list[int]:
    """Find unused ports, which the system then gives to no other socket for about a minute."""
    return [_reserve_port() for _ in range(count)]


def _reserve_port() -> int:
    """Leave a port in TIME_WAIT. Only a server that names it and sets SO_REUSEADDR can then take it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()  # the end that closes first is the one that waits
        port: int = listener.getsockname()[1]
    return port
