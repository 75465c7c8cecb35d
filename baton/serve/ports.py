"""Loopback ports for processes that are about to start."""

import contextlib
import socket


def free_ports(count: int) -> list[int]:
    """Find unused ports. Each is held until the last is found, so that no two are the same."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]
