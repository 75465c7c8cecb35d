"""What gateways and workers tell each other about adapters and updated weights.

A *copy* is Baton's own copy of an adapter's or a checkpoint's files, named by the digest of their bytes. A
gateway says in every ping which copies it wants, and a worker says in every heartbeat which it has ready. So
a service that starts late, or misses a message, needs no special treatment.
"""

from dataclasses import dataclass, field

ORIGINAL_WEIGHTS = ""  # in place of a copy's digest: the MODEL that a worker was started with


@dataclass(frozen=True, slots=True, order=True)
class Catalog:
    """What new requests get. Gateways propose the next one, and a worker takes the first of each number."""

    number: int = 0
    weights: str = ORIGINAL_WEIGHTS
    adapters: tuple[tuple[str, str], ...] = ()  # names and copies. An empty copy hides a --lora-modules name
    is_paused: bool = False


@dataclass(frozen=True, slots=True)
class Wants:
    """The copies that a gateway needs its workers to keep ready, for new requests and for running ones."""

    catalog: Catalog = Catalog()
    adapters: frozenset[str] = frozenset()
    weights: frozenset[str] = frozenset()
    next_weights: str | None = None  # which an update is about to put in the catalog
    copies: frozenset[str] = frozenset()  # that can be fetched from this gateway


@dataclass(frozen=True, slots=True)
class Room:
    """What a worker's flags and memory allow."""

    takes_updates: bool = False
    max_loras: int = 0
    max_lora_rank: int = 0
    max_loaded: int = 1  # versions of the weights that it can run side by side


@dataclass(frozen=True, slots=True)
class Holdings:
    """What a worker has made of the copies that are wanted."""

    catalog: Catalog = Catalog()
    ready: dict[str, str] = field(default_factory=dict)  # by copy: its fingerprint, or the adapter's digest
    refused: dict[str, str] = field(default_factory=dict)  # by copy: why. `PATH` stands for its folder
    loaded: frozenset[str] = frozenset()  # the fingerprints that have an engine now
    copies: frozenset[str] = frozenset()  # that can be fetched from this worker
    room: Room = Room()


PATH = "<path>"


@dataclass(frozen=True, slots=True)
class Fetch:
    """Between a gateway and a worker, either way: asks for a piece of a copy."""

    copy: str
    file: int  # by the order of the files' names
    offset: int


@dataclass(frozen=True, slots=True)
class Piece:
    """Answers a `Fetch`. It has no data at the end of a file, and no name after the last file."""

    asked: Fetch
    name: str
    data: bytes
