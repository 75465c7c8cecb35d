"""`baton ping`: a worker's health check. A TCP probe would also pass one that is loading or frozen."""

import argparse
import sys

import zmq

from baton.flags import read
from baton_config.settings import TransportSettings
from baton_wire import codec, sockets
from baton_wire.messages import SILENCE_SECONDS, Heartbeat, Ping


def run_ping(arguments: argparse.Namespace) -> None:
    transport = read(TransportSettings, arguments)
    with zmq.Context() as context, sockets.connect(context, arguments.address, transport, 1) as socket:
        socket.send_multipart(codec.encode(Ping()), zmq.NOBLOCK)
        has_answer = socket.poll(int(1000 * SILENCE_SECONDS))
        try:
            answer = codec.decode(socket.recv_multipart()) if has_answer else None
        except codec.MalformedMessage as error:
            sys.exit(f"{arguments.address} is not a worker of this version of Baton: {error}")
    if not isinstance(answer, Heartbeat):
        sys.exit(
            f"No answer from {arguments.address} in {SILENCE_SECONDS:g} s. "
            "The worker is down, loading or frozen, or has another transport secret."
        )
    print(f"The {answer.role} worker at {arguments.address} is {answer.state}.")
