"""The problems on which bandits are simulated, and the play of one bandit for each seed.

A multi-armed bandit's kernels are called from a compiled loop; any other bandit is driven through
its public methods. Given the same streams, the two ways make the same choices.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ulterior.bandits.log import Arms, check_arms, check_contexts
from ulterior.bandits.online.live import Bandit
from ulterior.bandits.online.multi_armed import MultiArmed
from ulterior.bandits.online.rules import Stream, pull, record_reward, uniform
from ulterior.core import progress
from ulterior.core.arrays import as_floats, offsets_of
from ulterior.core.checks import Range, check_range, reward_fault
from ulterior.core.errors import InputError
from ulterior.core.frames import headers_of, is_frame, is_pandas, same_rows
from ulterior.core.native.jit import inline, kernel, lean_kernel
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints
from ulterior.model.checking.alignment import by_header, by_label
from ulterior.model.labels import labels_of_rows

_SCORES_PER_CALL = 2**20  # Keeps a call to some hundredths of a second, and so Ctrl-C prompt.
_ROUNDS_BETWEEN_REPORTS = 1024


@dataclass(frozen=True, eq=False)
class BanditProblem:
    """Arms and how they pay. Build one with `of_means`, `of_rewards` or `of_classes`.

    Attributes:
        means: Each arm's mean reward, scaled to [0, 1], in each context: (contexts, arms).
        contexts: Each round shows one of these rows, drawn at random.
        pool: Observed rewards to draw from, scaled, arm after arm as `offsets` divides them. If
            there are none, a reward is one end of the range or the other.
    """

    arms: list[Any]
    reward_range: Range
    means: Floats
    contexts: Floats
    pool: Floats
    offsets: Ints

    @classmethod
    def of_means(
        cls,
        means: Any,
        contexts: Any = None,
        *,
        arms: Arms | None = None,
        reward_range: Range = (0.0, 1.0),
    ) -> Self:
        """Return arms that pay the top or the bottom of the range, such as a click or none.

        `means` is {arm: mean}, a list or, with `contexts`, an array of shape (contexts, arms).
        """
        if is_frame(means):
            means, contexts = same_rows({"means": means, "contexts": contexts})
            arms = check_arms(headers_of(means) if arms is None else arms)
            means = by_header("means", means, "arm", arms)
        elif isinstance(means, Mapping) or is_pandas(means):
            arms = check_arms(list(means.keys()) if arms is None else arms)
            means = by_label("means", means, {"arm": arms})
        rows = np.empty((1, 0)) if contexts is None else check_contexts(contexts).copy()
        table = np.atleast_2d(_scaled("means", means, reward_range))
        labels = check_arms(table.shape[-1] if arms is None else arms)
        if table.shape != (len(rows), len(labels)) or not table.size:
            raise InputError(
                f"means has shape {np.shape(means)}; give one for each of {len(labels):,} arms"
                + ("." if contexts is None else f" in each of {len(rows):,} contexts.")
            )
        no_pool = np.empty(0), np.zeros(1, np.int64)
        return cls(labels, check_range(reward_range), table, rows, *no_pool)

    @classmethod
    def of_rewards(cls, rewards: Mapping[Any, Any], *, reward_range: Range = (0.0, 1.0)) -> Self:
        """Return arms that each pay one of their observed rewards: {arm: rewards}."""
        rewards = dict(rewards.items())
        labels = check_arms(list(rewards))
        pools = [_scaled(f"Arm {arm!r}", rewards[arm], reward_range).ravel() for arm in rewards]
        sizes = np.array([len(pool) for pool in pools])
        if not sizes.all():
            raise InputError(f"Arm {labels[sizes.argmin()]!r} has no rewards to draw from.")
        means = np.array([[pool.mean() for pool in pools]])
        pooled = np.concatenate(pools), offsets_of(sizes)
        return cls(labels, check_range(reward_range), means, np.empty((1, 0)), *pooled)

    @classmethod
    def of_classes(cls, contexts: Any, classes: Iterable[Any]) -> Self:
        """Return labelled data as a bandit problem: naming a row's class pays 1, any other 0."""
        contexts, classes = same_rows({"contexts": contexts, "classes": classes})
        arms, codes = np.unique(labels_of_rows("classes", classes), return_inverse=True)
        return cls.of_means(codes[:, None] == np.arange(len(arms)), contexts, arms=arms)


def _scaled(name: str, rewards: Any, reward_range: Range) -> Floats:
    values, (low, high) = as_floats(name, rewards), check_range(reward_range)
    if len(outside := values[~((low <= values) & (values <= high))]):
        raise InputError(f"{name}: {reward_fault(outside[0], (low, high))}")
    return np.ascontiguousarray((values - low) / (high - low))


@dataclass(frozen=True)
class Schedule:
    """What is to be played. Each seed has two `streams`: the bandit's and the problem's."""

    problem: BanditProblem
    rounds: Ints
    delay: int
    streams: Stream


class Runs(NamedTuple):
    """For each seed: the regret (scaled) after each scheduled round, and each arm's pulls."""

    regret: Floats
    pulls: Ints

    @classmethod
    def start(cls, schedule: Schedule) -> "Runs":
        n_seeds, n_arms = len(schedule.streams), len(schedule.problem.arms)
        return cls(np.zeros((n_seeds, len(schedule.rounds))), np.zeros((n_seeds, n_arms), np.int64))


def _gaps(problem: BanditProblem) -> Floats:
    return np.asarray(problem.means.max(axis=1, keepdims=True) - problem.means)


@lean_kernel
def _draw_row(n_rows: int, stream: Stream) -> int:
    return int(uniform(stream) * n_rows) if n_rows > 1 else 0


@lean_kernel
def _draw_reward(mean: float, pool: Floats, offsets: Ints, arm: int, stream: Stream) -> float:
    draw = uniform(stream)
    if len(pool):
        return float(pool[offsets[arm] + int(draw * (offsets[arm + 1] - offsets[arm]))])
    return 1.0 if draw < mean else 0.0


def play_live(template: Bandit, schedule: Schedule, task: str) -> Runs:
    """Drive a copy of the bandit for each seed, as a user would."""
    runs, problem, gaps = Runs.start(schedule), schedule.problem, _gaps(schedule.problem)
    low, high = template.reward_range
    indices = {label: index for index, label in enumerate(template.arms)}
    marks, horizon = schedule.rounds.tolist(), int(schedule.rounds[-1])
    for seed, (own, world) in enumerate(schedule.streams.copy()):
        bandit, regret, mark = template.replica(own), 0.0, 0
        late: deque[tuple[int, float]] = deque()
        for time in range(horizon):
            if time % _ROUNDS_BETWEEN_REPORTS == 0:
                progress.report(task, fraction=(seed + time / horizon) / len(schedule.streams))
            row = _draw_row(len(gaps), world)
            decision = bandit.decide(problem.contexts[row])
            arm = indices[decision.arm]
            mean = problem.means[row, arm]
            reward = _draw_reward(mean, problem.pool, problem.offsets, arm, world)
            late.append((decision.id, min(low + (high - low) * reward, high)))
            if len(late) > schedule.delay:
                bandit.credit(*late.popleft())
            runs.pulls[seed, arm] += 1
            regret += gaps[row, arm]
            if time + 1 == marks[mark]:
                runs.regret[seed, mark], mark = regret, mark + 1
    return runs


def play_compiled(template: MultiArmed, schedule: Schedule, task: str) -> Runs:
    """Run the bandit's kernels for each seed, on all threads."""
    runs, problem, n_seeds = Runs.start(schedule), schedule.problem, len(schedule.streams)
    tables, settings = (np.stack([part] * n_seeds) for part in template.kernel_state())
    late = np.zeros((n_seeds, schedule.delay + 1, 2))
    states = tables, settings, schedule.streams.copy(), late, *runs
    world = problem.means, _gaps(problem), problem.pool, problem.offsets, schedule.rounds

    horizon, budget = int(schedule.rounds[-1]), max(1, _SCORES_PER_CALL // len(problem.arms))
    stretch = min(horizon, budget)
    group = budget // stretch
    for start in range(0, horizon, stretch):

        def play_group(first: int, start: int = start) -> None:
            progress.report(task, fraction=(start + stretch * first / n_seeds) / horizon)
            own = (state[first : first + group] for state in states)
            _play_seeds(*own, *world, start, min(start + stretch, horizon))  # type: ignore[call-arg, arg-type]

        map_threads(play_group, range(0, n_seeds, group))
    return runs


@kernel
def _play_seeds(
    tables: Floats,
    all_settings: Floats,
    streams: Stream,
    late: Floats,
    regret: Floats,
    pulls: Ints,
    means: Floats,
    gaps: Floats,
    pool: Floats,
    offsets: Ints,
    rounds: Ints,
    start: int,
    stop: int,
) -> None:
    """Play the rounds from `start` to `stop`. `late` is a ring of (arm, reward) for each seed."""
    ring = late.shape[1]
    for seed in range(len(tables)):
        # Copies, since neighbouring seeds' state may share a cache line with another thread's.
        table, settings = tables[seed].copy(), all_settings[seed].copy()
        own, world = streams[seed, 0].copy(), streams[seed, 1].copy()
        queue, counts = late[seed].copy(), pulls[seed].copy()
        mark, slot = np.searchsorted(rounds, start + 1), start % ring
        total = regret[seed, -1]  # The last entry holds the running total between calls.
        for time in range(start, stop):
            row = _draw_row(len(means), world)
            arm, _ = pull(table, settings, own)
            queue[slot, 0] = arm
            queue[slot, 1] = _draw_reward(means[row, arm], pool, offsets, arm, world)
            slot = slot + 1 if slot + 1 < ring else 0
            if time + 1 >= ring:
                record_reward(table, settings, own, int(queue[slot, 0]), queue[slot, 1])
            counts[arm] += 1
            total += gaps[row, arm]
            if time + 1 == rounds[mark]:
                regret[seed, mark] = total
                mark += 1
        regret[seed, -1] = total
        streams[seed, 0, 0], streams[seed, 1, 0] = own[0], world[0]
        _copy(table, tables[seed])
        _copy(settings, all_settings[seed])
        _copy(queue, late[seed])
        _copy(counts, pulls[seed])


@inline
def _copy(source: NDArray[Any], target: NDArray[Any]) -> None:
    # An assignment to a slice would take seconds longer to compile.
    for index in range(source.size):
        target.flat[index] = source.flat[index]
