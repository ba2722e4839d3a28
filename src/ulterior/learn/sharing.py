"""When and how the episodes of one simulator are shared among this machine's cores.

The clock decides, so the results must not depend on the decision. A worker therefore helps only
after it has repeated one of this process's episodes exactly. That rules out an environment that
ignores its seed or remembers earlier episodes, and one that came out differently over there.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from ulterior.core.errors import UlteriorError
from ulterior.core.threads import thread_count
from ulterior.core.types import Ints

if TYPE_CHECKING:
    from ulterior.core.cluster.processes import Processes

# All in seconds of the environment's own steps.
_BEFORE_STARTING = 0.5
_LEAST_SHARE = 0.008
_SLOW_STEP = 4e-5  # Beside such a step, little is saved by asking the policy about several states.
_TO_START = 1.0

_ROUNDS_BETWEEN_TRIES = 8


@dataclass
class Usage:
    """The episodes and steps that this process has run, and the seconds that those steps took."""

    episodes: int = 0
    steps: int = 0
    seconds: float = 0.0


class _Simulator(Protocol):
    width: int
    step_limit: int
    usage: Usage


class Sharing:
    """Runs a simulator's episodes here, and on workers too once that has been seen to pay.

    Args:
        remake: Makes the same simulator in another process.
    """

    def __init__(self, remake: Callable[[], Any]) -> None:
        self._remake = remake
        self._processes: Processes | None = None
        self._latest = Usage()
        self._seconds_worth_sharing = 0.0
        self._pace: dict[bool, float] = {}  # Recent seconds for a step, shared and not.
        self._n_rounds = 0

    def run(self, simulator: _Simulator, play: Callable[..., Any], seeds: Ints) -> Iterator[Any]:
        """Yield the `Episodes` that `play(simulator, seeds)` gives for the seeds, part by part."""
        n_seeds = len(seeds)
        while len(seeds):
            simulator.usage = Usage()
            count = self._count_to_use(len(seeds))
            now, seeds = np.split(seeds, [count * simulator.width])
            began = time.perf_counter()
            if self._processes and count > 1:
                parts = self._processes.map(play, simulator, self._parts(simulator, now, count))
            else:
                parts = [play(simulator, now)]
            pace = (time.perf_counter() - began) / sum(len(part.rewards) for part in parts)
            # Workers that are still starting slow this process, which would flatter them later.
            if count > 1 or self._processes is None or True in self._pace:
                self._pace[count > 1] = (pace + self._pace.get(count > 1, pace)) / 2
            self._latest = simulator.usage if simulator.usage.episodes else self._latest
            if (wanted := self._count_worthwhile(n_seeds)) > 1:
                self._seconds_worth_sharing += simulator.usage.seconds
                if self._seconds_worth_sharing >= _BEFORE_STARTING:
                    self._start(wanted - 1, partial(play, seeds=now[:1]), _first_of(parts[0]))
            yield from parts

    @property
    def _episode_seconds(self) -> float:
        return self._latest.seconds / max(self._latest.episodes, 1)

    def _count_worthwhile(self, n_episodes: int) -> int:
        """Return how many processes these episodes would keep busy, with this one."""
        shares = int(n_episodes * self._episode_seconds / _LEAST_SHARE)
        return max(min(shares, n_episodes, thread_count()), 1)

    def _count_to_use(self, n_episodes: int) -> int:
        """Return how many processes take the next round."""
        self._n_rounds += 1
        # Other programs may have the cores, and sharing then only costs.
        loses = self._pace.get(True, 0.0) > self._pace.get(False, math.inf)
        if self._processes is None or (loses and self._n_rounds % _ROUNDS_BETWEEN_TRIES):
            return 1
        # Only a job that is long beside a worker's start and its trial waits for one.
        needed = _TO_START + 2 * self._episode_seconds
        patience = needed if n_episodes * self._episode_seconds > 4 * needed else 0.0
        return min(self._count_worthwhile(n_episodes), 1 + self._processes.count_ready(patience))

    def _start(self, count: int, replay: Callable[[Any], Any], expected: Any) -> None:
        from ulterior.core.cluster.processes import Processes

        self._processes = self._processes or Processes()
        self._processes.start(count, partial(_proven, self._remake, replay, expected))

    def _parts(self, simulator: _Simulator, seeds: Ints, count: int) -> list[Ints]:
        """Cut the seeds evenly, or if lengths vary into shrinking parts, so that all end as one."""
        usage = self._latest
        is_even = usage.steps == usage.episodes * simulator.step_limit
        if is_even or usage.seconds < _SLOW_STEP * usage.steps:
            return np.array_split(seeds, count)
        parts = []
        while len(seeds):
            part, seeds = np.split(seeds, [math.ceil(len(seeds) / (2 * count))])
            parts.append(part)
        return parts

    def close(self) -> None:
        if self._processes:
            self._processes.close()


def _first_of(episodes: Any) -> Any:
    length = episodes.lengths[0]
    return episodes.observations[:length], episodes.rewards[:length], episodes.last_observations[0]


def _proven(remake: Callable[[], Any], replay: Callable[[Any], Any], expected: Any) -> Any:
    """Return a new simulator, if it repeats an episode both when fresh and when used."""
    simulator = remake()
    for _ in range(2):
        if not data_equivalence(_first_of(replay(simulator)), expected, exact=True):
            raise UlteriorError("An episode does not follow from its seed alone.")
    return simulator
