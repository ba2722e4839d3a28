"""Runs an environment, to test the table that it publishes against what it does."""

import itertools
import math
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import gammaln, logsumexp

from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.types import Bools, Floats, Ints

_STEPS_FOR_MOVE, _FEWEST_STEPS, _MOST_STEPS = 5, 8_000, 30_000
_RESETS, _TRIES = 500, 10
_LOOK_AHEAD, _BOREDOM = 0.9, 3  # A move's novelty is (1 + the times seen) to the power −3.
_FALSE_ALARM = 1e-8
_PRIOR_COUNTS = (2, 20, 200)


class Published(NamedTuple):
    """An environment's table: its states, actions and start, then a row for each move.

    Attributes:
        states: What each of the innermost environment's states is called, in its own order.
        start: The chance of starting in each of those, if it is known.
    """

    states: Ints
    actions: Ints
    start: Any
    state: Ints
    action: Ints
    probability: Floats
    ahead: Ints
    reward: Floats
    ends: Bools

    def renamed(self, names: Ints) -> Self:
        """Return the table in which each of `states` has the corresponding one of `names`."""
        new, first = names[np.argsort(self.states)], self.states.min()
        state, ahead = new[self.state - first], new[self.ahead - first]
        return self._replace(states=names, state=state, ahead=ahead)


def mismatch(env: Any, fault: str) -> InputError:
    """Return the error for an environment that is not what its table says."""
    return InputError(
        f"The table `P` of {type(env.unwrapped).__name__} is not the model of this environment: "
        f"{fault}. To learn from it as it is, use ulterior.learn. For the table alone, without "
        "its wrappers or what `step` adds, pass check=False."
    )


@dataclass(slots=True)
class _Move:
    ahead: int
    reward: float
    ends: bool
    probability: float = 0.0
    seen: int = 0

    def __str__(self) -> str:
        return f"state {self.ahead}, reward {self.reward:g}{' and the end' * self.ends}"


class Trial:
    """Steps an environment toward the moves that it has seen least, and compares each with `table`.

    Attributes:
        start: The table's, or if it has none, the shares of many resets.
    """

    def __init__(self, env: Any, table: Published) -> None:
        self._env, self._table = env, table
        self._budget = min(max(_STEPS_FOR_MOVE * len(table.state), _FEWEST_STEPS), _MOST_STEPS)
        self._moves: dict[int, dict[int, list[_Move]]] = defaultdict(lambda: defaultdict(list))
        for state, action, chance, *outcome in zip(*(c.tolist() for c in table[3:]), strict=True):
            moves = self._moves[state][action]
            if (move := _find(moves, *outcome)) is None:
                moves.append(move := _Move(*outcome))
            move.probability += chance
        self.start = self._sampled_start() if table.start is None else table.start

    def run(self) -> int | None:
        """Raise if the environment departs from the table. Return its time limit, if one showed."""
        if self._table.start is not None:
            self._check_start()
        limit = self._walk()
        self._visit_the_rest()
        pairs = [(state, action) for state, moves in self._moves.items() for action in moves]
        if (worst := _least_likely([self._moves[s][a] for s, a in pairs])) is not None:
            state, action = pairs[worst]
            odd = _oddest(self._moves[state][action])
            raise mismatch(self._env, f"action {action} in state {state} gave {odd}")
        return limit

    def _first_states(self, count: int) -> Counter[int]:
        firsts = Counter(int(self._env.reset()[0]) for _ in range(count))
        if strays := set(firsts) - set(self._table.states.tolist()):
            raise mismatch(self._env, f"it began in state {min(strays)}, which it does not have")
        return firsts

    def _sampled_start(self) -> Floats:
        firsts = self._first_states(self._budget)
        if len(firsts) > 1:
            warnings.warn(
                f"the environment has no `initial_state_distrib`, so the start is estimated from "
                f"{self._budget:,} resets. To give it exactly, use mdp.replace(start=).",
                UlteriorWarning,
                stacklevel=4,
            )
        return np.array([firsts[state] / self._budget for state in self._table.states.tolist()])

    def _check_start(self) -> None:
        firsts, chances = self._first_states(_RESETS), np.asarray(self.start, np.float64)
        starts = [
            _Move(state, 0.0, False, chance, firsts[state])
            for state, chance in zip(self._table.states.tolist(), chances.tolist(), strict=True)
            if chance or firsts[state]
        ]
        if not all(move.probability for move in starts) or _least_likely([starts]) is not None:
            odd = _oddest(starts).replace(", reward 0", "")
            raise mismatch(self._env, f"its resets gave {odd}")

    def _walk(self) -> int | None:
        """Play whole episodes, by real-time dynamic programming with novelty as the prize."""
        values: dict[int, float] = defaultdict(lambda: 1.0)

        def promise(moves: list[_Move]) -> float:
            total = 0.0
            for move in moves:
                later = 0.0 if move.ends else _LOOK_AHEAD * values[move.ahead]
                total += move.probability * max((1.0 + move.seen) ** -_BOREDOM, later)
            return total

        state, age, oldest, cut_at = int(self._env.reset()[0]), 0, 0, set()
        for _ in range(self._budget):
            if not (choices := self._moves.get(state)):
                raise mismatch(self._env, f"it reached state {state}, which has no moves there")
            values[state], action = max((promise(moves), a) for a, moves in choices.items())
            move, truncated = self._step(state, action)
            state, age, oldest = move.ahead, age + 1, max(oldest, age + 1)
            if truncated and not move.ends:
                cut_at.add(age)
            if truncated or move.ends:
                state, age = int(self._env.reset()[0]), 0
        return oldest if cut_at == {oldest} else None

    def _visit_the_rest(self) -> None:
        """Where the state is `s`, as in toy-text, go straight to missed moves, then random ones."""
        inner, table = self._env.unwrapped, self._table
        own = dict(zip(table.states.tolist(), itertools.count(int(inner.observation_space.start))))
        if own[int(self._env.reset()[0])] != getattr(inner, "s", None):
            return
        live = np.union1d(table.ahead[~table.ends], table.states[np.asarray(self.start) > 0])
        pairs = [(s, a, moves) for s in live.tolist() for a, moves in self._moves[s].items()]
        kinds = Counter(zip(table.reward.tolist(), table.ends.tolist(), strict=True))
        missed = [(s, a, move) for s, a, moves in pairs for move in moves if not move.seen]
        missed.sort(key=lambda row: kinds[row[2].reward, row[2].ends])  # A goal, say, comes first.
        unseen = ((s, a) for s, a, move in missed for _ in range(_TRIES) if not move.seen)
        random = itertools.cycle((s, a) for s, a, moves in pairs if len(moves) > 1)
        for state, action in itertools.islice(itertools.chain(unseen, random), self._budget):
            self._env.reset()
            inner.s = own[state]
            self._step(state, action)

    def _step(self, state: int, action: int) -> tuple[_Move, bool]:
        ahead, reward, terminated, truncated, _ = self._env.step(action)
        outcome, moves = (int(ahead), float(reward), bool(terminated)), self._moves[state][action]
        if (move := _find(moves, *outcome)) is None:
            raise mismatch(
                self._env,
                f"action {action} in state {state} gave {_Move(*outcome)}, where the table has "
                f"{'; or '.join(map(str, moves[:4]))}{'; and more' * (len(moves) > 4)}",
            )
        move.seen += 1
        return move, bool(truncated)


def _find(moves: list[_Move], ahead: int, reward: float, ends: bool) -> _Move | None:
    for move in moves:
        # An environment may hand out its rewards in single precision.
        if (move.ahead, move.ends) == (ahead, ends) and math.isclose(
            move.reward, reward, rel_tol=1e-6, abs_tol=1e-12
        ):
            return move
    return None


def _least_likely(groups: list[list[_Move]]) -> int | None:
    """Return the group whose counts fit its probabilities worst, if chance cannot explain them.

    The evidence is the likelihood ratio of a Dirichlet mixture against the table, for any one group
    or for all together. Under the table it is a martingale, so by Ville's inequality it reaches
    1 / α with probability at most α, however the actions were chosen.
    """
    group = np.repeat(np.arange(len(groups)), list(map(len, groups)))
    chance, seen = np.array([(m.probability, m.seen) for moves in groups for m in moves]).T
    totals, evidence = np.bincount(group, seen), []
    for count in _PRIOR_COUNTS:
        each = gammaln(count * chance + seen) - gammaln(count * chance) - seen * np.log(chance)
        evidence.append(np.bincount(group, each) + gammaln(count) - gammaln(count + totals))
    tests = [*np.sum(evidence, axis=1), logsumexp(evidence) - math.log(np.size(evidence))]
    if max(tests) < math.log(len(tests) / _FALSE_ALARM):
        return None
    return int(np.max(evidence, axis=0).argmax())


def _oddest(moves: list[_Move]) -> str:
    total = sum(move.seen for move in moves)
    odd = max(moves, key=lambda move: move.seen / total - move.probability)
    return f"{odd} in {odd.seen} of {total} tries, where its probability is {odd.probability:.3g}"
