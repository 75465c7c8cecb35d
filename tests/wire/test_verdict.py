import dataclasses

import pytest

from baton_wire import codec
from baton_wire.messages import Blocks
from baton_wire.metadata import BlockMetadata, Fingerprint, KVFormat, Numerics, Position, RopeFormat
from baton_wire.verdict import Accept, Recompute, Reject, judge

EXPECTED = BlockMetadata(
    protocol=1,
    fingerprint=Fingerprint(
        "weights",
        RopeFormat("exact", 4096, "frequencies"),
        KVFormat("int8", "token-head", 16, "panels-1", 30, 3, 64),
        Numerics("bfloat16", "none", "cpu", "avx2", 1),
    ),
    regime="short",
    position=Position("transfer", 16, 64, "hash"),
    checksum="sum",
)


def variations(value, path=()):
    """`value` with each of its leaves changed in turn, and the path to that leaf."""
    if not dataclasses.is_dataclass(value):
        yield path, value + 1 if isinstance(value, int) else "long"
        return
    for field in dataclasses.fields(value):
        for leaf, changed in variations(getattr(value, field.name), (*path, field.name)):
            yield leaf, dataclasses.replace(value, **{field.name: changed})


VARIATIONS = dict(variations(EXPECTED))


@pytest.mark.parametrize("policy", ["recompute", "reject"])
def test_equal_metadata_is_accepted_after_crossing_the_wire(policy):
    assert judge(codec.decode(codec.encode(Blocks(EXPECTED))).metadata, EXPECTED, policy) == Accept()


@pytest.mark.parametrize("path", VARIATIONS, ids=".".join)
def test_every_field_is_judged_and_only_a_foreign_worker_is_rejected(path):
    lenient, strict = (judge(VARIATIONS[path], EXPECTED, policy) for policy in ("recompute", "reject"))
    assert isinstance(lenient, Recompute)
    assert lenient.mismatch.field.endswith(path[-1])
    assert lenient.mismatch.offered != lenient.mismatch.expected
    assert strict == (
        Reject(lenient.mismatch) if path[0] in ("protocol", "fingerprint", "adapter") else lenient
    )


def test_a_mismatch_names_the_field_and_both_values():
    mismatch = judge(VARIATIONS["fingerprint", "kv_format", "block_size"], EXPECTED, "reject").mismatch
    assert str(mismatch) == "kv_format.block_size is 17 at prefill and 16 at decode"
    assert mismatch.reason == "kv_format"
