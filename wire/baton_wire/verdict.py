"""What decode does with KV that another worker computed."""

from dataclasses import dataclass
from itertools import chain
from typing import Literal

from baton_wire.metadata import BlockMetadata, Mismatch, differences

MismatchPolicy = Literal["recompute", "reject"]


@dataclass(frozen=True, slots=True)
class Accept:
    pass


@dataclass(frozen=True, slots=True)
class Recompute:
    mismatch: Mismatch


@dataclass(frozen=True, slots=True)
class Reject:
    mismatch: Mismatch


Verdict = Accept | Recompute | Reject


def judge(offered: BlockMetadata, expected: BlockMetadata, policy: MismatchPolicy) -> Verdict:
    """Nothing is ever converted: a foreign block differs from the one that decode would have computed."""
    foreign = chain(
        differences(offered.protocol, expected.protocol, "protocol"),
        differences(offered.fingerprint, expected.fingerprint),
    )
    if mismatch := next(foreign, None):
        return Reject(mismatch) if policy == "reject" else Recompute(mismatch)
    # The rest is damage, not configuration, so it is no reason to fail the client.
    damaged = chain(
        differences(offered.regime, expected.regime, "rope.regime"),
        differences(offered.position, expected.position, "position"),
        differences(offered.checksum, expected.checksum, "checksum"),
    )
    if mismatch := next(damaged, None):
        return Recompute(mismatch)
    return Accept()
