"""Map over independent parts, and add: in this process, or on a Ray cluster when asked.

The caller cuts the job into parts, and gives each random part a seed of its own. Answers come back
in the parts' order, so a result does not depend on where it was computed. Work may be repeated
after a worker is lost, so it must have no effect but its answer.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeAlias, TypeVar

from ulterior.core.threads import thread_count

Shared = TypeVar("Shared")
Part = TypeVar("Part")
State = TypeVar("State")
Answer = TypeVar("Answer")

RayAddress: TypeAlias = str | None
"""A running Ray cluster's "host:port", or "auto" to look for one; None for this process."""


def map_parts(
    function: Callable[[Shared, Part], Answer],
    shared: Shared,
    parts: Iterable[Part],
    ray: RayAddress = None,
) -> Iterator[Answer]:
    """Yield `function(shared, part)` for each part, in order.

    On Ray each part takes one core, and `shared` goes to each worker once, where it keeps whatever
    it caches between parts. A worker's errors and warnings are raised here.

    Example:
        >>> sum(map_parts(pow, 2, range(4)))
        15
    """
    if ray is None:
        return (function(shared, part) for part in parts)
    from ulterior.core.cluster import workers

    workers.connect(ray)
    return workers.map_tasks(function, shared, parts)


def machines(ray: RayAddress) -> list[int]:
    """Return the number of cores on each machine. This also checks that the cluster answers."""
    if ray is None:
        return [thread_count()]
    from ulterior.core.cluster import workers

    workers.connect(ray)
    return list(workers.cores_by_node().values())


class PlacedParts(Generic[State]):
    """Parts that stay where they were built, to be asked again and again. See `place_parts`."""

    def __init__(self, ask: Callable[..., list[Any]]) -> None:
        self._ask = ask

    def each(self, function: Callable[..., Answer], *arguments: Any) -> list[Answer]:
        """Return `function(state, *arguments)` for each part's state."""
        return self._ask(function, arguments)

    def add(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the sum of the tuples that `each` gives, entry by entry; None if any is None."""
        answers = self.each(function, *arguments)
        if any(answer is None for answer in answers):
            return None
        return tuple(map(sum, zip(*answers, strict=True)))


@contextmanager
def place_parts(
    build: Callable[[Shared, Part], State],
    shared: Shared,
    parts: Sequence[Part],
    ray: RayAddress = None,
) -> Iterator[PlacedParts[State]]:
    """Give each part a worker that keeps `build(shared, part)` until the block ends.

    On Ray the parts are dealt out among the machines, and those on one machine share its cores.
    A worker that takes the place of a lost one builds its state afresh.
    """
    if ray is None:
        states = [build(shared, part) for part in parts]
        yield PlacedParts(lambda function, arguments: [function(s, *arguments) for s in states])
        states.clear()
        return
    from ulterior.core.cluster import workers

    workers.connect(ray)
    with workers.actors(build, shared, parts) as ask:
        yield PlacedParts(ask)
