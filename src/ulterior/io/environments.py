"""Reads the model that a Gymnasium toy-text environment publishes as `P`, and tests it."""

import copy
import itertools
import math
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
from scipy.special import gammaln, logsumexp

from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.types import Bools, Floats, Ints
from ulterior.learn.simulator import RECORDERS, Recipe, layers, time_limit
from ulterior.model.checking.assembly import rows_from_entries
from ulterior.model.mdp import MDP
from ulterior.model.pairs import END
from ulterior.model.policies.encoding import counting_from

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


def from_gymnasium(
    env: Any, *, discount: float | None = None, horizon: int | None = None, check: bool = True
) -> MDP:
    """Return the MDP of a toy-text environment, or of its id, such as "FrozenLake-v1".

    Its table `P` is put through any wrappers that transform rewards, actions or observations. The
    environment is then run, and refused if it departs from that table. It is left as it was found.

    A state that is entered only by moves that end the episode is terminal. Any other move that
    ends it earns its reward and leads nowhere.

    Args:
        env: An environment, its id, or a function that makes it.
        discount, horizon: With neither, the horizon is the environment's time limit.
        check: If false, take `P` as it stands, whatever the wrappers and `step` do.

    Example:
        >>> from_gymnasium("FrozenLake-v1", discount=0.99)
        MDP(16 states, 4 actions, 128 transitions, discount=0.99)
    """
    if isinstance(env, str) or callable(env):
        with closing(Recipe(env)() if isinstance(env, str) else env()) as made:
            return from_gymnasium(made, discount=discount, horizon=horizon, check=check)
    table, limit = _published(env), time_limit(env)
    if check:
        with _borrowed(env) as running:
            if runs := type(env.unwrapped).step is not gym.Env.step:  # Some are a table alone.
                running.reset(seed=0)
            table = _through_wrappers(table, running)
            if runs:
                trial = Trial(running, table)
                table, limit = table._replace(start=trial.start), trial.run() or limit
    if horizon is None and discount is None:
        horizon = limit
    mdp = _mdp(table, discount, horizon)
    if limit and horizon and horizon > limit:
        warnings.warn(
            f"horizon is {horizon}, but the environment stops after {limit} steps.",
            UlteriorWarning,
            stacklevel=2,
        )
    return mdp


def _published(env: Any) -> Published:
    if isinstance(env, gym.vector.VectorEnv) or not hasattr(env, "unwrapped"):
        raise InputError(f"Give one Gymnasium environment or its id, not a {type(env).__name__}.")
    inner, name = env.unwrapped, type(env.unwrapped).__name__
    spaces = inner.observation_space, inner.action_space
    if not hasattr(inner, "P") or not all(isinstance(s, gym.spaces.Discrete) for s in spaces):
        raise InputError(
            f"{name} does not publish its transitions as `P`, with Discrete spaces, as toy-text "
            "environments do. To learn from it by acting, use ulterior.learn."
        )
    try:
        moves = [
            (state, action, *move)
            for state, choices in _items(inner.P)
            for action, outcomes in _items(choices)
            for move in outcomes
            if move[0] != 0
        ]
        state, action, probability, ahead, reward, ends = np.array(moves, np.float64).T
    except (IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"In {name}, P[state][action] must list (probability, next state, reward, terminated)."
        ) from error
    state, action, ahead = (values.astype(np.int64) for values in (state, action, ahead))
    start = getattr(inner, "initial_state_distrib", None)
    states, actions = (np.arange(space.start, space.start + space.n) for space in spaces)
    return Published(states, actions, start, state, action, probability, ahead, reward, ends > 0)


def _items(container: Any) -> Any:
    return container.items() if hasattr(container, "items") else enumerate(container)


@contextmanager
def _borrowed(env: Any) -> Iterator[Any]:
    """Yield `env` with its rendering and recording off, and put its attributes back afterwards.

    A copy would not do, since a wrapper's function may look at the original.
    """
    active = [layer for layer in layers(env) if type(layer).__name__ not in RECORDERS]
    found = [dict(vars(layer)) for layer in active]
    try:
        for layer, within in zip(active, [*active[1:], None], strict=True):
            for name, value in list(vars(layer).items()):
                if isinstance(value, list | dict | set | deque | np.ndarray):
                    vars(layer)[name] = copy.copy(value)
            vars(layer).update({"render_mode": None} if within is None else {"env": within})
        yield active[0]
    finally:
        for layer, attributes in zip(active, found, strict=True):
            vars(layer).clear()
            vars(layer).update(attributes)


def _through_wrappers(table: Published, env: Any) -> Published:
    """Apply the wrappers that say what they do. Whether that is all they do is tested later."""
    for wrapper in layers(env)[-2::-1]:
        states, actions = (_values(wrapper, kind) for kind in ("observation", "action"))
        if isinstance(wrapper, gym.RewardWrapper):
            rewards, which = np.unique(table.reward, return_inverse=True)
            given = np.array([float(wrapper.reward(reward)) for reward in rewards.tolist()])
            table = table._replace(reward=given[which])
        if isinstance(wrapper, gym.ActionWrapper):
            rows = [np.flatnonzero(table.action == wrapper.action(a)) for a in actions.tolist()]
            moves: Any = [column[np.concatenate(rows)] for column in table[3:]]
            table = Published(table.states, actions, table.start, *moves)
            table = table._replace(action=np.repeat(actions, list(map(len, rows))))
        if isinstance(wrapper, gym.ObservationWrapper):
            shown = [int(wrapper.observation(state)) for state in table.states.tolist()]
            table = table.renamed(np.array(shown))
        if not (np.array_equal(np.sort(table.states), states) and set(table.actions) == {*actions}):
            raise mismatch(env, f"{type(wrapper).__name__} gives it other states or actions")
    return table


def _values(wrapper: Any, kind: str) -> Ints:
    if not isinstance(space := getattr(wrapper, f"{kind}_space"), gym.spaces.Discrete):
        raise mismatch(wrapper, f"{type(wrapper).__name__} makes each {kind} a {space}")
    return np.arange(space.start, space.start + space.n)


def _mdp(table: Published, discount: float | None, horizon: int | None) -> MDP:
    first, n_states = table.states.min(), len(table.states)
    state, ahead = table.state - first, table.ahead - first
    start = None if table.start is None else np.asarray(table.start)[np.argsort(table.states)]
    terminal = _terminal(state, ahead, table.ends, start, n_states)
    rows = rows_from_entries(
        state,
        table.action - table.actions[0],
        np.where(table.ends & ~terminal[ahead], END, ahead),
        table.probability,
        table.reward * ~terminal[state],
        (counting_from(first, n_states), counting_from(table.actions[0], len(table.actions))),
    )
    return MDP.from_rows(rows, discount=discount, horizon=horizon, start=start, terminal=terminal)


def _terminal(state: Ints, ahead: Ints, ends: Bools, start: Any, n_states: int) -> Bools:
    ended_in = np.bincount(ahead[ends & (ahead != state)], minlength=n_states) > 0
    lived_in = np.bincount(ahead[~ends], minlength=n_states) > 0
    # With no known start, any state might be one.
    return np.asarray(ended_in & ~lived_in & (False if start is None else start == 0))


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
