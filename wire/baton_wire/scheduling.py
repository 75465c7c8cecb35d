"""What decides a request's turn on a worker. It never changes an answer."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SchedulingClass:
    tenant: str = ""  # a digest. Tenants share a worker equally
    priority: int = 0  # lower goes first, among the requests of one tenant


DEFAULT_CLASS = SchedulingClass()
