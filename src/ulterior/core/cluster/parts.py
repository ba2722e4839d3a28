"""Map over independent parts, and add: in this process, or on a Ray cluster when asked.

The caller cuts the job into parts, and gives each random part a seed of its own. Answers come back
in the parts' order, so a result does not depend on where it was computed. Work may be repeated
after a worker is lost, so it must have no effect but its answer.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, TypeAlias, TypeVar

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
    from ulterior.core.cluster.workers import Cluster

    return Cluster.at(ray).map(function, shared, parts)


def machines(ray: RayAddress) -> list[int]:
    """Return the number of cores on each machine. This also checks that the cluster answers."""
    if ray is None:
        from ulterior.core.threads import thread_count

        return [thread_count()]
    from ulterior.core.cluster.workers import Cluster

    return list(Cluster.at(ray).cores().values())


class Held(Generic[State]):
    """Parts that stay where they were built, to be asked again and again. See `hold`."""

    def __init__(self, states: Sequence[State]) -> None:
        self._states = states

    def each(self, function: Callable[..., Answer], *arguments: Any) -> list[Answer]:
        """Return `function(state, *arguments)` for each part's state."""
        return [function(state, *arguments) for state in self._states]

    def add(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return the sum of what `each` gives: tuples entry by entry, and None if any is None."""
        answers = self.each(function, *arguments)
        if any(answer is None for answer in answers):
            return None
        if isinstance(answers[0], tuple):
            return tuple(map(sum, zip(*answers, strict=True)))
        return sum(answers)

    def close(self) -> None:
        """Let go of the parts."""
        self._states = []


def hold(
    build: Callable[[Shared, Part], State],
    shared: Shared,
    parts: Sequence[Part],
    ray: RayAddress = None,
) -> closing[Held[State]]:
    """Return a context in which each part has a worker that holds `build(shared, part)`.

    On Ray the parts are dealt out among the machines, and those on one machine share its cores.
    A worker that takes the place of a lost one builds its state afresh.
    """
    if ray is None:
        return closing(Held([build(shared, part) for part in parts]))
    from ulterior.core.cluster.workers import Cluster

    return closing(Cluster.at(ray).hold(build, shared, parts))
