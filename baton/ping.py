"""`baton ping`: a worker's health check. Its port alone says little: it is open while loading, or frozen."""

import argparse
import sys

import zmq

from baton.flags import read
from baton_config.settings import TransportSettings
from baton_wire import codec, sockets
from baton_wire.messages import SILENCE_SECONDS, Heartbeat, Ping


def ping(arguments: argparse.Namespace) -> None:
    transport = read(TransportSettings, arguments)
    with zmq.Context() as context, sockets.connect(context, arguments.address, transport, 1) as socket:
        socket.send_multipart(codec.encode(Ping()), zmq.NOBLOCK)
        try:
            answer = (
                codec.decode(socket.recv_multipart()) if socket.poll(int(1000 * SILENCE_SECONDS)) else None
            )
        except codec.MalformedMessage as error:
            sys.exit(f"{arguments.address} is not a worker of this version of Baton: {error}")
    if not isinstance(answer, Heartbeat):
        sys.exit(
            f"No answer from {arguments.address} in {SILENCE_SECONDS:g} s. "
            "The worker is down, loading or frozen, or has another transport secret."
        )
    print(f"The {answer.role} worker at {arguments.address} is {answer.state}.")
