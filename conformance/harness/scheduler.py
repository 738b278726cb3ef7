"""The xdist scheduler: one worker per card, and the host's cases split across all.

The controller first asks device processes which backends are present and what cards they have. The scheduler then gives
each card to one worker, and splits the CPU's cases across all of them. A worker runs its card's kernel cases, then
those that start their own processes. Cases that need every card come last. Cases that need over 2 GiB of the host's
memory take turns, and on the CPU share one worker.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

#: A worker starts an item only once it knows the next; one more hides the round trip.
QUEUED = 3
#: Items sent at a time while their queue is long. Near its end they go one by one, so that workers finish together.
BATCH, LONG_QUEUE = 8, 200


class CardScheduling:
    def __init__(self, lanes: Callable[[], list[str]], complain: Callable[[str], None]) -> None:
        self.lanes, self.complain = lanes, complain
        self.collection: list[str] | None = None
        self.queues: dict[str, deque[int]] = {}
        self.sent: dict[Any, list[int]] = {}
        self.ready: set[Any] = set()
        self.lane_of: dict[Any, str] = {}

    @property
    def nodes(self) -> list[Any]:
        return list(self.sent)

    @property
    def collection_is_completed(self) -> bool:
        return self.collection is not None

    @property
    def tests_finished(self) -> bool:
        return self.collection is not None and not any(self.queues.values())

    @property
    def has_pending(self) -> bool:
        return any(self.queues.values()) or any(self.sent.values())

    def add_node(self, node: Any) -> None:
        self.sent[node] = []

    def add_node_collection(self, node: Any, collection: Sequence[str], *_: object) -> None:
        if self.collection is None:
            self.collection = list(collection)
            for index, lane in enumerate(self.lanes()):
                self.queues.setdefault(lane, deque()).append(index)
        if list(collection) == self.collection:
            self.ready.add(node)
        else:
            self.complain("the workers collected different cases")
            node.shutdown()

    def mark_test_complete(self, node: Any, item_index: int, duration: float = 0) -> None:
        self.sent[node].remove(item_index)
        self._feed(node)

    def mark_test_pending(self, item: str) -> None:
        assert self.collection
        self._put_back(self.collection.index(item))

    def remove_node(self, node: Any) -> str | None:
        sent = self.sent.pop(node)
        self.ready.discard(node)
        self.lane_of.pop(node, None)
        for index in reversed(sent[1:]):
            self._put_back(index)
        return self.collection[sent[0]] if sent and self.collection else None

    def schedule(self) -> None:
        for node in self.ready:
            self._feed(node)

    def _put_back(self, index: int) -> None:
        self.queues[self.lanes()[index]].appendleft(index)

    def _feed(self, node: Any) -> None:
        while not node.shutting_down and len(self.sent[node]) < QUEUED:
            lane = self.lane_of.get(node)
            if not lane or not self.queues[lane]:
                taken = set(self.lane_of.values()) - {""}
                free = [name for name, queue in self.queues.items() if queue and name not in taken]
                if not free:
                    # Ending the worker also frees its card, for the cases that need them all.
                    node.shutdown()
                    return
                # A card's queue comes before the one that any worker serves, whose name is empty.
                lane = self.lane_of[node] = next(filter(None, free), "")
            queue = self.queues[lane]
            batch = [queue.popleft() for _ in range(BATCH if len(queue) > LONG_QUEUE else 1)]
            self.sent[node] += batch
            node.send_runtest_some(batch)
