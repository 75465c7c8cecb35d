"""What a request's cached data depends on, besides its tokens."""

from dataclasses import dataclass

from baton_wire.metadata import digest


@dataclass(frozen=True, slots=True)
class CacheKey:
    """Two requests share KV blocks, prompt scores and a route to a worker only if their keys are equal."""

    salt: str = ""  # from the tenant and the request's `cache_salt`
    adapter: str = ""  # the digest of the request's LoRA adapter, if it has one

    def digest(self, **context: object) -> bytes:
        """Return the root of a chain of hashes. `context` is what else the hashed data depends on."""
        adapter = {"adapter": self.adapter} if self.adapter else {}  # so that KV on disk keeps its names
        return digest({"salt": self.salt} | adapter | context).encode()
