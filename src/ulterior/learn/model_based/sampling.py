"""Draws next states from a user's generative model, and keeps only their tallies."""

import inspect
import numbers
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ulterior.core.arrays import as_floats, renumber, sums_by
from ulterior.core.checks import check_count, reward_fault
from ulterior.core.cluster.parts import RayAddress, map_parts
from ulterior.core.errors import InputError
from ulterior.core.progress import report
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
from ulterior.core.types import Floats, Ints, Seed
from ulterior.model.checking.alignment import by_label
from ulterior.model.counting import count_mdp
from ulterior.model.demonstrations import ENDED, Demonstrations
from ulterior.model.labels import Labels
from ulterior.model.mdp import MDP
from ulterior.model.pairs import END

_DRAWS_IN_A_BATCH = 1 << 18
_SINGLE_DRAWS_IN_A_PART = 1 << 12
_FEWEST_PARTS = 64  # So that workers can share even a few slow draws.
_BYTES_FOR_A_TALLY = 100.0


class Space:
    """States or actions as the user's own objects, such as tuples, and their `labels`."""

    def __init__(self, given: int | Iterable[Any], what: str) -> None:
        self.items: Any
        if isinstance(given, numbers.Real):
            self.labels = Labels(check_count(f"{what}s", given))
            self.items = range(len(self.labels))
        else:
            self.items = list(given)  # type: ignore[arg-type]
            count = check_count(f"The number of {what}s", len(self.items))
            self.labels = Labels.of(self.items, count, what)
        require_memory(200.0 * len(self.items), f"A list of these {what}s", "Use fewer.")
        self.array = np.asarray(self.items, None if len({*map(type, self.items)}) == 1 else object)
        self._indices = {item: index for index, item in enumerate(self.items)}

    def __contains__(self, item: object) -> bool:
        """Return whether `item` is one of these, and not a collection of them."""
        return isinstance(item, Hashable) and item in self._indices

    def find(self, items: Any) -> Ints:
        """Return the index of each item in a sequence or an array, or −1."""
        if isinstance(items, np.ndarray):
            if items.ndim == 1 and items.dtype.kind == self.array.dtype.kind == "i":
                return self.labels.find(items)
            items = items.tolist() if items.ndim == 1 else map(tuple, items.tolist())
        return np.array([self._indices.get(item, -1) for item in items], np.int64)


def outline_of(
    states: Space,
    actions: Space,
    rewards: Any,
    available: Any,
    terminal: Any,
    start: Any,
    timing: dict[str, Any],
) -> MDP:
    """Return an MDP in which every action stays put: all but the transitions, checked up front."""
    shape = len(states.labels), len(actions.labels)
    n_pairs = shape[0] * shape[1]
    require_memory(_BYTES_FOR_A_TALLY * n_pairs, f"Sampling {n_pairs:,} pairs", "Use fewer.")
    available = by_label("available", available, {"state": states.labels, "action": actions.labels})
    offered = np.ones(shape) if available is None else as_floats("available", available) != 0
    if offered.shape != shape:
        raise InputError(f"available has shape {offered.shape}; give {shape}.")
    if np.ndim(rewards) > 2 or (isinstance(rewards, list) and any(map(sparse.issparse, rewards))):
        raise InputError(
            "Rewards that depend on the next state must come from the sampler. It is not told the "
            "step, so for any that depend on that, make the step part of the state."
        )
    stays = 1.0 * offered.ravel(), np.arange(n_pairs) // shape[1], np.arange(n_pairs + 1)
    outline = MDP(
        sparse.csr_array(stays, shape=(n_pairs, shape[0])),
        rewards,
        terminal=[terminal] if terminal in states else terminal,
        start={start: 1} if start in states else start,
        states=states.labels.names,
        actions=actions.labels.names,
        **timing,
    )
    if outline.terminal.all():
        raise InputError("Every state is terminal, so there is nothing to draw.")
    return outline


class Tally:
    """Draws every pair of a generative model equally often. Memory follows the distinct outcomes.

    Attributes:
        draws: How many times each pair has been drawn.
    """

    def __init__(self, source: "GenerativeModel", seed: Seed, ray: RayAddress) -> None:
        if ray is not None and not source.takes_rng:
            raise InputError(
                "On Ray, the sampler must draw from a parameter called rng. Each worker would "
                "otherwise get a copy of its generator, and repeat the others' draws."
            )
        self._source, self._rng, self._ray = source, np.random.default_rng(seed), ray
        self.draws = self._n_tallies = 0
        self._earned = np.zeros(len(source.outline.pairs))
        self._tallies: list[tuple[Ints, Ints, Ints]] = []  # Pairs, next states and their counts.

    def draw_up_to(self, draws: int) -> None:
        """Draw every pair until it has been drawn this many times in all."""
        each = draws - self.draws
        total = each * len(self._source.deciding)
        size = _DRAWS_IN_A_BATCH
        if not self._source.batched:
            size = min(-(-total // _FEWEST_PARTS), _SINGLE_DRAWS_IN_A_PART)
        seed = int(self._rng.integers(2**63))
        parts = (_Part(at, min(at + size, total), each, seed) for at in range(0, total, size))
        tallies = map_parts(GenerativeModel.tallied, self._source, parts, self._ray)
        for done, drawn in enumerate(tallies):
            report("Sampling", f"{draws:,} draws for each pair", done * size / total)
            self._earned[drawn.pairs[0] :][: len(drawn.earned)] += drawn.earned
            self._tallies.append(drawn[:3])
            self._n_tallies += len(drawn.pairs)
            require_memory(_BYTES_FOR_A_TALLY * self._n_tallies, "The counted model", "Draw less.")
        self.draws = draws

    def model(self) -> MDP:
        """Return the MDP counted from the draws so far."""
        outline = self._source.outline
        pairs, reached, counts = map(np.concatenate, zip(*self._tallies, strict=True))
        log = Demonstrations.from_rows(
            outline.pairs.states[pairs],
            outline.pairs.actions[pairs],
            np.arange(len(pairs) + 1),
            next_states=reached,
            ordered=False,
            weights=counts.astype(np.float64),
            weight_kind="frequency",
        )
        shared = ("discount", "horizon", "start", "terminal", "states", "actions")
        options = {name: getattr(outline, name) for name in shared}
        model = count_mdp(log, unseen_unavailable=True, **options)
        return model.replace(pair_rewards=outline.pair_rewards + self._earned / self.draws)


class _Part(NamedTuple):
    """The draws from `first` up to `stop`, where every pair in turn has `each` of them."""

    first: int
    stop: int
    each: int
    seed: int


class _Drawn(NamedTuple):
    """Each distinct outcome and its count; and the total reward of each pair, from the first."""

    pairs: Ints
    reached: Ints
    counts: Ints
    earned: Floats


@dataclass(frozen=True)
class GenerativeModel:
    """Calls the user's function for one part of the draws, and checks its answers.

    Attributes:
        reward_range: None if the outline's rewards are the true ones, so that none are drawn.
    """

    function: Callable[..., Any]
    outline: MDP
    states: Space
    actions: Space
    reward_range: tuple[float, float] | None
    batched: bool

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"The sampler is a {type(self.function).__name__}; give a function.")

    @cached_property
    def takes_rng(self) -> bool:
        return "rng" in inspect.signature(self.function).parameters

    @cached_property
    def deciding(self) -> Ints:
        return np.flatnonzero(self.outline.pairs.actions != END)

    def tallied(self, part: _Part) -> _Drawn:
        pairs = self.deciding[np.arange(part.first, part.stop) // part.each]
        function = self.function
        if self.takes_rng:
            function = partial(function, rng=np.random.default_rng([part.seed, part.first]))
        reached, rewards = self._draw(function, pairs)
        local, width = pairs - pairs[0], self.outline.n_states - ENDED
        keys, which = renumber(local * width + (reached - ENDED), (int(local[-1]) + 1) * width)
        earned = np.zeros(0) if rewards is None else sums_by(local, rewards)
        return _Drawn(keys // width + pairs[0], keys % width + ENDED, np.bincount(which), earned)

    def _draw(self, function: Callable[..., Any], pairs: Ints) -> tuple[Ints, Floats | None]:
        """Return the next state's index or `ENDED`, and the reward, of one draw of each pair."""
        outline = self.outline
        call = self._call_once if self.batched else self._call_for_each
        ahead, *rest = call(function, outline.pairs.states[pairs], outline.pairs.actions[pairs])
        rewards = self._checked_rewards(pairs, rest[0]) if rest else None
        ends = np.asarray(rest[1], np.bool_) if rest[1:] else np.zeros(len(pairs), np.bool_)
        try:
            reached = self.states.find(ahead)
        except TypeError as error:
            raise self._misshapen(f"something that is no state ({error})") from None
        if (unknown := (reached < 0) & ~ends).any():
            state = ahead[unknown.argmax()]
            place = outline.pairs.describe(pairs[unknown.argmax()])
            raise self._misshapen(f"the unknown next state {state!s:.60} for {place}")
        # Arriving in a terminal state ends the episode anyway, and may yet earn its reward.
        ends = ends & ((reached < 0) | ~outline.terminal[reached])
        return np.where(ends, ENDED, reached), rewards

    def _call_once(self, function: Callable[..., Any], states: Ints, actions: Ints) -> list[Any]:
        answer = function(self.states.array[states], self.actions.array[actions])
        parts = [answer] if self.reward_range is None else self._checked_parts(answer)
        columns = [np.asarray(part) for part in parts]
        shapes = [column.shape for column in columns]
        if {shapes[0][:1], *shapes[1:]} != {states.shape}:
            raise self._misshapen(f"the shape {listing(shapes)} for {len(states):,} draws")
        return columns

    def _call_for_each(
        self, function: Callable[..., Any], states: Ints, actions: Ints
    ) -> list[Any]:
        state, action = self.states.items.__getitem__, self.actions.items.__getitem__
        answers = list(map(function, map(state, states.tolist()), map(action, actions.tolist())))
        if self.reward_range is None:
            return [answers]
        return list(zip(*((*self._checked_parts(one), False) for one in answers), strict=False))

    def _checked_parts(self, answer: Any) -> Sequence[Any]:
        if not (isinstance(answer, tuple) and 2 <= len(answer) <= 3):
            raise self._misshapen(f"{answer!r:.60}")
        return answer

    def _checked_rewards(self, pairs: Ints, drawn: Any) -> Floats:
        assert self.reward_range is not None
        rewards, (lowest, highest) = as_floats("The rewards drawn", drawn), self.reward_range
        if (bad := ~((rewards >= lowest) & (rewards <= highest))).any():
            fault = reward_fault(rewards[bad.argmax()], self.reward_range)
            raise InputError(f"In {self.outline.pairs.describe(pairs[bad.argmax()])}, {fault}")
        return rewards

    def _misshapen(self, answer: str) -> InputError:
        wanted = "(next state, reward) or (next state, reward, terminated), unless"
        if self.reward_range is None:
            wanted = "the next state alone, since"
        each = " Each is an array, with one entry for each draw." * self.batched
        return InputError(
            f"The sampler returned {answer}. It must return {wanted} rewards= is given.{each}"
        )
