"""What a worker says of itself to its gateways, five times a second."""

import os

from baton_engine.engine import Engine
from baton_wire.messages import Heartbeat, Role
from baton_wire.metadata import PROTOCOL


def heartbeat(engine: Engine, role: Role, session: str, draining: bool) -> Heartbeat:
    stats = engine.stats()
    return Heartbeat(
        protocol=PROTOCOL,
        role=role,
        session=session,
        pid=os.getpid(),
        state="draining" if draining else "ready",
        fingerprint=engine.fingerprint,
        context_limit=engine.spec.context_limit,
        vocab_size=engine.spec.config.vocabulary,
        steps=stats.num_steps,
        running=stats.num_running,
        waiting=stats.num_waiting,
        blocks_in_use=stats.num_blocks_in_use,
        blocks_total=engine.spec.blocks,
        counters=dict(engine.counters),
        device=engine.runner.device,
        ranks=engine.spec.ranks,
    )
