"""The order in which waiting requests are offered admission.

The tenant with the fewest running sequences goes first. Among its requests, the one with the lowest priority
goes first, then the one with the fewest running sequences, and then the oldest.
"""

import heapq
from collections import defaultdict

from baton_engine.scheduler.queue import RequestQueue, SequenceGroup, Tenant

MAX_OVERTAKINGS = 16  # after these, a tenant's oldest waiting request inherits the overtaker's priority


def _request_order(group: SequenceGroup) -> tuple[int, int, int]:
    return group.priority, len(group.running), group.arrival


class Turns:
    """A heap of tenants, each with a heap of its waiting requests. It serves for one round of admission."""

    def __init__(self, queue: RequestQueue) -> None:
        self._queue = queue
        self._oldest_first: defaultdict[Tenant, list[SequenceGroup]] = defaultdict(list)
        for group in queue:
            if group.waiting:
                self._oldest_first[group.tenant].append(group)
        self._requests = {
            tenant: sorted((_request_order(group), group) for group in groups)  # a sorted list is a heap
            for tenant, groups in self._oldest_first.items()
        }
        self._tenants = sorted((self._tenant_order(tenant), tenant) for tenant in self._requests)

    def __bool__(self) -> bool:
        return bool(self._tenants)

    @property
    def head(self) -> SequenceGroup:
        return self._requests[self._tenants[0][1]][0][1]

    def on_admitted(self) -> None:
        """The head has had one sequence admitted, and queues again for its next."""
        group = self.head
        oldest = next((each for each in self._oldest_first[group.tenant] if each.waiting), group)
        if oldest.arrival < group.arrival and oldest.priority > group.priority:
            oldest.num_overtakings += 1
            if oldest.num_overtakings == MAX_OVERTAKINGS:
                oldest.priority, oldest.num_overtakings = group.priority, 0
        heapq.heapreplace(self._requests[group.tenant], (_request_order(group), group))
        heapq.heapreplace(self._tenants, (self._tenant_order(group.tenant), group.tenant))

    def skip_request(self) -> None:
        tenant = self.head.tenant
        heapq.heappop(self._requests[tenant])
        if self._requests[tenant]:
            heapq.heapreplace(self._tenants, (self._tenant_order(tenant), tenant))
        else:
            self.skip_tenant()

    def skip_tenant(self) -> None:
        heapq.heappop(self._tenants)

    def _tenant_order(self, tenant: Tenant) -> tuple[bool, int, int]:
        _, first = self._requests[tenant][0]
        return first.is_background, self._queue.num_running[tenant], first.arrival
