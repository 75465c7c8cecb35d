"""What decode does with KV that another worker computed."""

from dataclasses import dataclass
from itertools import chain
from typing import Literal

from baton_wire.metadata import BlockMetadata, Mismatch, differences

MismatchPolicy = Literal["recompute", "reject"]


@dataclass(frozen=True, slots=True)
class Accept:
    """The KV has the bits that decode would have computed."""


@dataclass(frozen=True, slots=True)
class Recompute:
    mismatch: Mismatch


@dataclass(frozen=True, slots=True)
class Reject:
    mismatch: Mismatch


Verdict = Accept | Recompute | Reject


def judge(offered: BlockMetadata, expected: BlockMetadata, policy: MismatchPolicy) -> Verdict:
    """Accept KV only if its metadata is as expected. Converting it would not give decode's own bits."""
    foreign = chain(
        differences(offered.protocol, expected.protocol, "protocol"),
        differences(offered.fingerprint, expected.fingerprint),
        differences(offered.adapter or "none", expected.adapter or "none", "adapter"),
    )
    if mismatch := next(foreign, None):
        return Reject(mismatch) if policy == "reject" else Recompute(mismatch)
    # Any other difference is damage, not misconfiguration, so it never fails the request.
    damaged = chain(
        differences(offered.regime, expected.regime, "rope.regime"),
        differences(offered.images, expected.images, "images"),
        differences(offered.position, expected.position, "position"),
        differences(offered.checksum, expected.checksum, "checksum"),
    )
    if mismatch := next(damaged, None):
        return Recompute(mismatch)
    return Accept()
