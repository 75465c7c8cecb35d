"""A worker with a secret does nothing for a peer that lacks it."""

import pytest
import zmq
from zmq.utils.monitor import parse_monitor_message

from baton_config.settings import StartupError, TransportSettings
from baton_wire import codec, sockets
from baton_wire.messages import Heartbeat, Ping, Warm
from baton_wire.sockets import Address
from benchmarks.testbed.answers import ask
from benchmarks.testbed.fleet import TIMEOUT_SECONDS, Fleet
from benchmarks.testbed.prompts import random_prompt
from tests.services.gateway.scripted import one_attempt

SECRET = "correct horse battery staple"
WORK = {
    "prefill": Warm("stranger", "a", random_prompt(64), "fixed", ""),
    "decode": one_attempt("stranger", "a", [5, 6, 7], 4),
}


@pytest.fixture(scope="module")
def fleet(tiny_llama):
    with Fleet(tiny_llama, env={"BATON_TRANSPORT_SECRET": SECRET}) as running:
        yield running


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


def steps_now(context, worker):
    """Asked as a peer that has the secret."""
    with sockets.connect(context, Address.parse(worker.address), TransportSettings(SECRET), 8) as socket:
        socket.send_multipart(codec.encode(Ping()))
        assert socket.poll(1000 * TIMEOUT_SECONDS)
        heartbeat = codec.decode(socket.recv_multipart())
    assert isinstance(heartbeat, Heartbeat)
    return heartbeat.steps, heartbeat.running, heartbeat.waiting


@pytest.mark.parametrize("has", ["nothing", "another secret", "the worker's public key"])
def test_a_peer_without_the_secret_gets_no_work_and_no_answer(fleet, context, has):
    public, secret = sockets._curve_keys("another" if has == "another secret" else SECRET)
    for worker in fleet.workers:
        before = steps_now(context, worker)
        with context.socket(zmq.DEALER) as stranger:
            stranger.linger = 0
            if has != "nothing":
                stranger.curve_serverkey = public
                own = (public, secret) if has == "another secret" else zmq.curve_keypair()
                stranger.curve_publickey, stranger.curve_secretkey = own
            monitor = stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
            stranger.connect(worker.address)
            stranger.send_multipart(codec.encode(WORK[worker.role]), zmq.NOBLOCK)
            assert monitor.poll(1000 * TIMEOUT_SECONDS)
            assert parse_monitor_message(monitor.recv_multipart())["event"] == zmq.EVENT_DISCONNECTED
            assert steps_now(context, worker) == before
            assert not stranger.poll(0)
            stranger.disable_monitor()
            monitor.close()
        assert "stranger" not in worker.log()


def test_services_that_share_the_secret_transfer_kv_and_never_log_it(fleet):
    ask(fleet, random_prompt(200))
    assert fleet.status()["transfers"] == {"accepted": 1, "recomputed": {}, "rejected": {}}
    assert not any(SECRET in service.log() for service in (fleet.gateway, *fleet.workers))


def test_off_loopback_a_worker_needs_a_secret_or_the_waiver(context):
    with pytest.raises(StartupError, match="BATON_TRANSPORT_SECRET"):
        sockets.listen(context, Address("0.0.0.0", 5601), TransportSettings())
