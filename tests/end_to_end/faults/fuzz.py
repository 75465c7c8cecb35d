"""Messages gone wrong, from a seeded generator."""

import dataclasses
import math

import msgspec

from baton_wire import codec
from baton_wire.encoding import Encode, Encoded, PackedSequence
from baton_wire.images import Image, PromptImage
from baton_wire.messages import (
    Abandon,
    Accepted,
    Blocks,
    Cancel,
    Choice,
    Entered,
    Failed,
    Generate,
    Heartbeat,
    Judged,
    Nearing,
    Need,
    Offer,
    Pending,
    Ping,
    Prefill,
    PromptChoices,
    Receipt,
    Reset,
    Sampling,
    Warm,
)
from baton_wire.metadata import PROTOCOL, BlockMetadata, Position
from baton_wire.tokens import Token, Tokens
from baton_wire.versions.messages import Fetch, Piece

_INTEGERS = (-(2**63), -1, 0, 1, 15, 16, 17, 99, 100, 101, 2047, 2048, 49_152, 2**31, 2**63, 2**64 - 1)
_FLOATS = (math.nan, math.inf, -math.inf, -1.0, 0.0, 5e-324, 1e-40, 0.5, 1e8, 1e308)
_STRINGS = ("", "\0", "%s\n", "é" * 999, "short", "long", "fixed", "{}")  # none is an address


def sound_messages(fingerprint, address, attempt="a", transfer="t"):
    """One of each kind. `address` is the only one that a worker is ever asked to connect to."""
    tokens = list(range(20, 116))
    metadata = BlockMetadata(PROTOCOL, fingerprint, "short", Position(transfer, 0, 96, "0"), "")
    sampling = Sampling(logit_bias=((5, 1.0),), stop_tokens=(2,), logprobs=2, repetition_penalty=1.1)
    images = (PromptImage(Image.of(1, 1, b"rgb"), ((2, 3),)),)
    return [
        Ping(),
        Heartbeat(PROTOCOL, "decode", "s", 1, "ready", fingerprint, 2048, 49_152, 0, 0, 0, 0, 128, {"a": 1}),
        Generate("r", [PromptChoices(tokens, 8, [Choice(attempt)])], sampling),
        Generate("r", [PromptChoices(tokens[:18], 8, [Choice(attempt, 1, (5, 6), score_from=3)])], sampling),
        Generate("r", [PromptChoices(tokens[:18], 8, [Choice(attempt)], images=images)], sampling),
        Encode(attempt, [PackedSequence(bytes(8))], 2),
        Encoded(attempt, bytes(8)),
        Fetch("c", 0, 0),
        Piece(Fetch("c", 0, 0), "name", b"data"),
        Accepted(attempt),
        Receipt(),
        Reset(),
        Cancel(attempt),
        Need(attempt, transfer, 0, 2, "short"),
        Nearing(attempt, 2, "long"),
        Prefill("r", attempt, transfer, tokens, 16, "short", "", address, fingerprint.digest),
        Warm("r", attempt, tokens, "long", ""),
        Abandon(attempt, transfer, "refused"),
        Offer(metadata),
        Blocks(metadata),
        Pending([transfer]),
        Judged(attempt, transfer, "recomputed", "checksum"),
        Entered(attempt, "prefill"),
        Tokens([Token(attempt, 3, 8, -1.0, ((8, -1.0),), None, 0)]),
        Failed(attempt, "invalid_request", "no"),
    ]


def altered(rng, value):
    """The same type with one leaf changed, most often to a value at an edge."""
    if dataclasses.is_dataclass(value):
        if not (fields := dataclasses.fields(value)):
            return value
        name = rng.choice(fields).name
        return dataclasses.replace(value, **{name: altered(rng, getattr(value, name))})
    if isinstance(value, msgspec.Struct):
        name = rng.choice(value.__struct_fields__)
        return msgspec.structs.replace(value, **{name: altered(rng, getattr(value, name))})
    if isinstance(value, list | tuple) and value:
        place = rng.randrange(len(value))
        changed = type(value)([*value[:place], altered(rng, value[place]), *value[place + 1 :]])
        return rng.choice([changed, changed, value[:0], value[:place], value * 30])
    return rng.choice({int: _INTEGERS, float: _FLOATS, str: _STRINGS}.get(type(value), _INTEGERS + _STRINGS))


def wrong(rng, message):
    """Frames that are msgpack, and mostly of the right types, but say what no service would."""
    for _ in range(rng.randrange(3)):
        message = altered(rng, message)
    return codec.encode(message) + [rng.randbytes(rng.choice([0, 1, 2560]))] * rng.choice([0, 0, 1, 2])


def mangled(rng, message):
    """Frames with bytes changed, cut, added or missing."""
    kind, fields = codec.encode(message)
    place = rng.randrange(len(fields))
    return rng.choice(
        [
            [kind, fields[:place] + rng.randbytes(1) + fields[place + 1 :]],
            [kind, fields[:place]],
            [kind, fields[:place] + rng.randbytes(rng.randrange(1, 9)) + fields[place:]],
            [kind, fields[:place] + b"\xdd\xff\xff\xff\xff"],  # a list of four billion items
            [kind, b"\x81\xa1x" + b"\x91" * 100_000],  # an unknown field, nested without end
            [kind, rng.randbytes(rng.randrange(64))],
            [rng.randbytes(rng.randrange(8)), fields],
            [fields, kind],
            [kind],
        ]
    )
