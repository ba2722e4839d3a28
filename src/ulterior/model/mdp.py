"""The Markov decision process that planning, learning and imitation all share."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import frozen
from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Ints, Sparse
from ulterior.model.checking import assembly, matrices, timing
from ulterior.model.labels import Labels
from ulterior.model.pairs import Pairs

if TYPE_CHECKING:
    from ulterior.model.factors import Factors

_ROUNDING = 1e-12
_CALLED = {"layers": "transitions", "offered": "available actions", "pair_rewards": "rewards"}


def chance_of_ending(transitions: Sparse) -> Floats:
    """Return what each row lacks of 1, beyond rounding."""
    lacking: Floats = 1 - transitions @ np.ones(transitions.shape[1])
    return np.where(lacking > _ROUNDING, lacking, 0.0)


@dataclass(frozen=True, eq=False, init=False, repr=False)
class MDP(Saveable):
    """A finite Markov decision process: immutable, and validated once.

    Args:
        transitions: Probabilities of shape (S, A, S), or a sparse matrix of shape (S·A, S) with
            row `s * A + a`. A row of zeros is an unavailable action. Sums within 0.005 of 1 are
            rescaled, and `notes` says so. If they vary with the step, one of these for each.
        rewards: Shape (S, A), (S,) or (S, A, S); −inf marks an unavailable action. Zero if omitted.
            If they vary with the step, (H, S, A), (H, S, 1) or (H, S, A, S).
        discount: In [0, 1]. Defaults to 1 with a horizon, and must be given without one, where 1
            means total reward until the episode ends.
        horizon: The number of decisions, at times 0 to H − 1; None for no limit.
        final_values: What it is worth to be in each state at time H: shape (S,), or by label.
        start: Probabilities of shape (S,), a {state: probability} mapping, or one state.
        terminal: States (or a boolean mask) that earn their reward once and end the episode.
        states, actions: Labels, as numbers or text. By default the indices.

    Attributes:
        pairs: The available (state, action) pairs.
        pair_transitions: CSR matrix (pairs, S), with sorted indices and no stored zeros. What a
            row lacks of 1 is its chance to end the episode; a terminal state's row is empty. If
            they vary, it has a *layer* of such rows for each distinct step: see `rows_at`.
        pair_rewards: Each pair's expected reward; shape (H, pairs) if they vary.
        layers: Each step's layer, if the transitions vary.
        offered: Whether each pair is available at each step, shape (H, pairs), if that varies.
        built_from: If only what can happen within the horizon was built, each state's first step.
        can_end: Whether any row sums to less than 1.
        counts: If the transitions were counted from a log, the steps behind each pair's row.
        factors: In place of `counts`, the counted distributions whose products the transitions are.
        counted_shares: If a fit has moved the `probabilities`, the ones that were counted.
        n_unseen: How many pairs are unavailable only because the log never took them.
        notes: Whatever was adjusted while reading the input, in plain words.

    Example:
        >>> MDP([[[0, 1]], [[1, 0]]], [[1], [0]], discount=0.9)
        MDP(2 states, 1 action, 2 transitions, discount=0.9)
    """

    pairs: Pairs
    pair_transitions: Sparse
    pair_rewards: Floats
    can_end: bool
    discount: float
    horizon: int | None
    start: Floats | None
    counts: Floats | None
    factors: "Factors | None"
    counted_shares: Floats | None
    n_unseen: int
    notes: tuple[str, ...]
    final_values: Floats | None = None
    layers: Ints | None = None
    offered: Bools | None = None
    built_from: Ints | None = None

    def __init__(
        self,
        transitions: ArrayLike | Sparse,
        rewards: ArrayLike | None = None,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        final_values: Any = None,
        start: Any = None,
        terminal: Any = None,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
    ) -> None:
        discount, horizon = assembly.check_timing(discount, horizon)
        rows, notes = matrices.rows_over_time(transitions, rewards, states, actions, horizon)
        mdp = self.from_rows(
            rows, discount=discount, horizon=horizon, start=start, terminal=terminal
        )
        final = timing.check_final_values(final_values, mdp.states, horizon)
        vars(self).update(vars(mdp), final_values=final, notes=notes + mdp.notes)

    @classmethod
    def from_rows(
        cls,
        rows: assembly.Rows | Iterable[assembly.Rows],
        *,
        discount: float | None = None,
        horizon: int | None = None,
        start: Any = None,
        terminal: Any = None,
    ) -> Self:
        """Return the MDP with one row of transitions for each available pair, or at each step."""
        discount, horizon = assembly.check_timing(discount, horizon)
        if isinstance(rows, assembly.Rows):
            parts = timing.Assembled(*assembly.assemble(rows, terminal))
        else:
            parts = timing.assemble_steps(rows, terminal)
        can_end = getattr(rows, "ending", None) is not None or bool(parts.pairs.terminal.any())
        given = {"can_end": can_end, "discount": discount, "horizon": horizon, "n_unseen": 0}
        mdp = cls.from_saved_fields(parts._asdict() | given)
        vars(mdp).update(start=mdp._checked_start(start))
        return mdp

    @classmethod
    def of_pairs(
        cls,
        pairs: Pairs,
        transitions: Sparse,
        discount: float,
        horizon: int | None,
        factors: "Factors | None" = None,
        **attributes: Any,
    ) -> Self:
        """Return the MDP with these attributes, which are not checked, and no rewards."""
        saved = {"pairs": pairs, "pair_transitions": transitions, "factors": factors}
        saved |= {"pair_rewards": np.zeros(len(pairs)), "discount": discount, "horizon": horizon}
        saved |= {"can_end": bool(chance_of_ending(transitions).any()), "n_unseen": 0, "notes": ()}
        return cls.from_saved_fields(saved | attributes)

    @classmethod
    def one_shot(
        cls,
        available: ArrayLike | Pairs,
        *,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
    ) -> Self:
        """Return choices that have no future: each state is a choice set, and the discount is 0.

        Args:
            available: Whether each choice set offers each action, shape (S, A).

        Example:
            >>> MDP.one_shot([[1, 1, 0], [1, 1, 1]], actions=["bus", "car", "train"])
            MDP(2 states, 3 actions, 0 transitions, discount=0)
        """
        is_made = isinstance(available, Pairs)
        pairs = cast(Pairs, available) if is_made else Pairs.offered(available, states, actions)
        return cls.of_pairs(pairs, sparse.csr_array((len(pairs), pairs.n_states)), 0.0, None)

    @property
    def is_one_shot(self) -> bool:
        """Whether nothing follows any choice."""
        return self.discount == 0 and self.horizon is None and not self.pair_transitions.nnz

    @classmethod
    def from_saved_fields(cls, saved: dict[str, Any]) -> Self:
        mdp = cls.__new__(cls)
        vars(mdp).update({name: saved.get(name) for name in cls.__dataclass_fields__})
        vars(mdp).update(pair_rewards=frozen(saved["pair_rewards"]))
        return mdp

    def replace(self, **changes: Any) -> Self:
        """Return a copy with another `discount`, `horizon`, `start`, `rewards` or `final_values`.

        It takes `pair_rewards` too. The copy shares the transitions, so it costs next to nothing.
        """
        discount, horizon = assembly.check_timing(
            changes.pop("discount", self.discount), changes.pop("horizon", self.horizon)
        )
        if self.built_from is not None:
            self._check_built(discount, horizon, changes.get("final_values"))
        changed = copy.copy(self)
        vars(changed).update(discount=discount, horizon=horizon)
        if horizon is None:
            changes.setdefault("final_values", self.final_values)
        for name, given in changes.items():
            if name == "start":
                value = self._checked_start(given)
            elif name == "final_values":
                value = timing.check_final_values(given, self.states, horizon)
            elif name in ("rewards", "pair_rewards"):
                among = self.pairs, horizon, self.offered
                value = frozen(matrices.check_rewards(given, *among, by_pair=name != "rewards"))
            else:
                raise InputError(f"replace() cannot change {name!r}; build a new MDP for that.")
            vars(changed)["pair_rewards" if name == "rewards" else name] = value
        for name, steps in changed._by_step.items():
            timing.check_length(_CALLED[name], len(steps), horizon)
        return changed

    def _check_built(self, discount: float, horizon: int | None, final_values: Any) -> None:
        """Raise if these would look further ahead than the moves were built."""

        def n_moves(horizon: int | None, final_values: Any) -> float:
            return (horizon or np.inf) - (final_values is None)

        has_moves = self.discount or self.pair_transitions.nnz
        built = n_moves(self.horizon, self.final_values) if has_moves else 0
        final_values = self.final_values if final_values is None else final_values
        if discount > 0 and n_moves(horizon, final_values) > built:
            raise InputError(
                "This MDP holds only the states and moves that its model file needed, so it cannot "
                "look further ahead. Fit the panel again, with the horizon, discount or "
                "final_values that you want."
            )

    def _with(self, **attributes: Any) -> Self:
        return self.from_saved_fields(self.saved_fields() | attributes)

    @property
    def _by_step(self) -> dict[str, Any]:
        """The attributes whose first axis is the step."""
        rewards = self.pair_rewards if self.pair_rewards.ndim == 2 else None
        found = {"layers": self.layers, "offered": self.offered, "pair_rewards": rewards}
        return {name: steps for name, steps in found.items() if steps is not None}

    @property
    def varies(self) -> bool:
        """Whether the transitions, the rewards or the available actions vary with the step."""
        return bool(self._by_step)

    def at(self, step: int) -> Self:
        """Return an MDP whose arrays are those of one step: with a horizon of 1, if they vary."""
        if not self.varies:
            return self
        if not 0 <= step < (horizon := cast(int, self.horizon)):
            raise InputError(f"There is no step {step}: the steps are 0 to {horizon - 1}.")
        return self._with(
            pair_transitions=self.transitions_at(step),
            pair_rewards=self.rewards_at(step),
            offered=None if self.offered is None else self.offered[step : step + 1],
            final_values=self.final_values if step == horizon - 1 else None,
            horizon=1,
            **dict.fromkeys(["layers", "factors", "counted_shares", "start"]),
        )

    def last_steps(self, count: int) -> Self:
        """Return the MDP of the horizon's last `count` steps."""
        changed = copy.copy(self)
        vars(changed).update({name: steps[-count:] for name, steps in self._by_step.items()})
        return changed.replace(horizon=count)

    @property
    def by_layer(self) -> list[Sparse]:
        """Each layer of `pair_transitions`, as a matrix (pairs, S) that shares its entries."""
        return [self.pair_transitions] if self.layers is None else self._sliced

    @cached_property
    def _sliced(self) -> list[Sparse]:
        whole, n_pairs, found = self.pair_transitions, len(self.pairs), []
        for first in range(0, whole.shape[0], n_pairs):
            starts = whole.indptr[first : first + n_pairs + 1]
            own = slice(starts[0], starts[-1])
            found.append(matrix := sparse.csr_array((n_pairs, self.n_states)))
            matrix.data, matrix.indices = whole.data[own], whole.indices[own]
            matrix.indptr = starts - starts[0]
        return found

    def layer_at(self, step: int) -> int:
        """Return which layer of the transitions a step uses."""
        return 0 if self.layers is None else int(self.layers[step])

    def transitions_at(self, step: int) -> Sparse:
        """Return the transitions (pairs, S) from one step to the next."""
        return self.by_layer[self.layer_at(step)]

    def rewards_at(self, step: int) -> Floats:
        """Return each pair's expected reward at a step."""
        return self.pair_rewards[step] if self.pair_rewards.ndim == 2 else self.pair_rewards

    def rows_at(self, steps: Ints | int, pairs: Ints) -> Ints:
        """Return the rows of `pair_transitions` and `ending` that pairs use at these steps."""
        if self.layers is None:
            return pairs
        return self.layers.take(steps, mode="clip") * np.int64(len(self.pairs)) + pairs

    def closed_at(self, step: int) -> Bools | None:
        """Return the pairs that a policy must not take at a step, if availability varies.

        Where a state offers nothing, nothing leads to it either, and so any policy will do.
        """
        if self.offered is None:
            return None
        return np.asarray(~self.offered[step] & self._offers_any(step)[self.pairs.states])

    def _offers_any(self, step: int) -> Bools:
        if self.offered is None:
            return np.ones(self.n_states, np.bool_)
        return self.pairs.any_by_state(self.offered[step])

    def ruling_out(self, pair_values: Floats, step: int) -> Floats:
        """Return rewards or Q values with −inf for the pairs that are closed at a step."""
        closed = self.closed_at(step)
        return pair_values if closed is None else np.where(closed, -np.inf, pair_values)

    @property
    def values_at_end(self) -> Floats:
        """V at time H: the final values, or zeros."""
        return np.zeros(self.n_states) if self.final_values is None else self.final_values.copy()

    @property
    def entries(self) -> Floats:
        """The transitions' probabilities, as they are stored."""
        return cast(Floats, self.pair_transitions.data)

    @property
    def probabilities(self) -> Floats:
        """What a fit of the transitions moves: the `entries`, or the outcomes of the `factors`."""
        return self.entries if self.factors is None else self.factors.probabilities

    def with_entries(self, entries: Floats) -> Self:
        """Return a copy with other `entries`, unchecked."""
        changed, matrix = copy.copy(self), copy.copy(self.pair_transitions)
        matrix.data = entries
        vars(changed).update(pair_transitions=matrix)
        for derived in ("ending", "arrivals", "_sliced"):
            vars(changed).pop(derived, None)
        return changed

    def with_factors(self, factors: "Factors") -> Self:
        """Return a copy whose transitions are the products of these."""
        changed = self.with_entries(factors.products(len(self.entries)))
        vars(changed).update(factors=factors)
        return changed

    def with_probabilities(self, probabilities: Floats) -> Self:
        """Return a counted MDP with other `probabilities`."""
        shares = self.probabilities if self.counted_shares is None else self.counted_shares
        if self.factors is None:
            changed = self.with_entries(probabilities)
        else:
            changed = self.with_factors(replace(self.factors, probabilities=probabilities))
        vars(changed).update(counted_shares=None if probabilities is shares else shares)
        return changed

    @property
    def is_counted(self) -> Bools:
        """Whether each pair's transitions come from counts, and so may lack what is rare."""
        if self.counts is None:
            return np.full(len(self.pairs), self.factors is not None)
        return self.counts > 0

    def as_declared(self) -> Self:
        """Return the MDP as if its unseen pairs had been declared unavailable."""
        return self._with(n_unseen=0)

    def as_counted(self) -> Self:
        """Return the MDP with the shares that were counted, where a fit has moved them."""
        return self if self.counted_shares is None else self.with_probabilities(self.counted_shares)

    @property
    def n_states(self) -> int:
        return self.pairs.n_states

    @property
    def n_actions(self) -> int:
        return self.pairs.n_actions

    @property
    def states(self) -> Labels:
        """The states' labels, in the order of every array."""
        return self.pairs.state_labels

    @property
    def actions(self) -> Labels:
        """The actions' labels, in the order of every array."""
        return self.pairs.action_labels

    @property
    def terminal(self) -> Bools:
        """Whether each state is terminal."""
        return self.pairs.terminal

    @property
    def rewards(self) -> Floats:
        """Expected rewards (S, A), or (H, S, A) if they vary; −inf for unavailable actions."""
        if self.offered is None:
            return self.pairs.to_grid(self.pair_rewards, -np.inf)
        return self.pairs.to_grid(np.where(self.offered, self.pair_rewards, -np.inf), -np.inf)

    @cached_property
    def ending(self) -> Floats:
        """Each row's probability of ending the episode: 1 in a terminal state, usually else 0."""
        return chance_of_ending(self.pair_transitions)

    @property
    def may_end(self) -> Bools:
        """Whether each row can end the episode, at once or by way of a terminal state."""
        return np.asarray(self.ending + self.pair_transitions @ self.terminal > 0)

    @cached_property
    def arrivals(self) -> Sparse:
        """The transitions transposed, as CSR (S, rows): the rows that lead to each state."""
        return self.pair_transitions.T.tocsr()

    def pair_q(self, ahead: Floats, step: int = 0) -> Floats:
        """Return each pair's r + discount × E V(next state) at a step, where V is `ahead`."""
        expected: Floats = self.transitions_at(step) @ ahead
        return self.rewards_at(step) + self.discount * expected

    def start_distribution(self, start: Any = None) -> Floats:
        """Return `start`, else this MDP's own, else the uniform one over non-terminal states."""
        chosen = self.start if start is None else self._checked_start(start)
        if chosen is None:
            open_states = ~self.terminal & self._offers_any(0)
            open_states = open_states if open_states.any() else self.terminal
            return np.asarray(open_states / open_states.sum())
        return chosen

    def _checked_start(self, start: Any) -> Floats | None:
        chances = assembly.check_start(start, self.states)
        if chances is not None and (stuck := (chances > 0) & ~self._offers_any(0)).any():
            raise InputError(
                f"start: state {self.states[stuck.argmax()]!r} has no action at the first step. "
                "Give it one, or start elsewhere."
            )
        return chances

    def __repr__(self) -> str:
        sizes = [(self.n_states, "state"), (self.n_actions, "action")]
        parts = [counted(*size) for size in sizes]
        parts += [counted(self.pair_transitions.nnz, "transition")]
        parts += [f"discount={self.discount:g}"] + [f"horizon={self.horizon}"] * bool(self.horizon)
        parts += ["varying by step"] * self.varies
        return f"MDP({', '.join(parts)})"
