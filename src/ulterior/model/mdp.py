"""The Markov decision process that planning, learning and imitation all share."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import frozen
from ulterior.core.errors import InputError
from ulterior.core.text import counted
from ulterior.core.types import Bools, Floats, Sparse
from ulterior.model.checking import assembly, matrices
from ulterior.model.labels import Labels
from ulterior.model.pairs import Pairs

if TYPE_CHECKING:
    from ulterior.model.factors import Factors

_ROUNDING = 1e-12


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
            rescaled, and `notes` says so.
        rewards: Shape (S, A), (S,) or (S, A, S); −inf marks an unavailable action. Zero if omitted.
        discount: In [0, 1]. Defaults to 1 with a horizon, and must be given without one, where 1
            means total reward until the episode ends.
        horizon: The number of decisions, at times 0 to H − 1; None for no limit.
        start: Probabilities of shape (S,), a {state: probability} mapping, or one state.
        terminal: States (or a boolean mask) that earn their reward once and end the episode.
        states, actions: Labels, as numbers or text. By default the indices.

    Attributes:
        pairs: The available (state, action) pairs.
        pair_transitions: CSR matrix (pairs, S), with sorted indices and no stored zeros. What a
            row lacks of 1 is its chance to end the episode; a terminal state's row is empty.
        pair_rewards: Each pair's expected reward.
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

    def __init__(
        self,
        transitions: ArrayLike | Sparse,
        rewards: ArrayLike | None = None,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        start: Any = None,
        terminal: Any = None,
        states: Iterable[Any] | None = None,
        actions: Iterable[Any] | None = None,
    ) -> None:
        timing = assembly.check_timing(discount, horizon)
        rows = matrices.rows_from_arrays(transitions, rewards, states, actions)
        self._assemble(rows, timing, start, terminal)

    @classmethod
    def from_rows(
        cls,
        rows: assembly.Rows,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        start: Any = None,
        terminal: Any = None,
    ) -> Self:
        """Return the MDP with one row of transitions for each available pair."""
        mdp = cls.__new__(cls)
        mdp._assemble(rows, assembly.check_timing(discount, horizon), start, terminal)
        return mdp

    @classmethod
    def of_pairs(
        cls,
        pairs: Pairs,
        transitions: Sparse,
        discount: float,
        horizon: int | None,
        factors: "Factors | None" = None,
    ) -> Self:
        """Return the MDP with these attributes, which are not checked, and no rewards."""
        saved = dict.fromkeys(field.name for field in fields(cls))
        saved |= {"pairs": pairs, "pair_transitions": transitions, "factors": factors}
        saved |= {"pair_rewards": np.zeros(len(pairs)), "discount": discount, "horizon": horizon}
        ends = bool(chance_of_ending(transitions).any())
        return cls.from_saved_fields(saved | {"can_end": ends, "n_unseen": 0, "notes": ()})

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

    def _assemble(
        self, rows: assembly.Rows, timing: tuple[float, int | None], start: Any, terminal: Any
    ) -> None:
        pairs, transitions, rewards, notes = assembly.assemble(rows, terminal)
        vars(self).update(
            pairs=pairs,
            pair_transitions=transitions,
            pair_rewards=frozen(rewards),
            can_end=rows.ending is not None or bool(pairs.terminal.any()),
            discount=timing[0],
            horizon=timing[1],
            start=assembly.check_start(start, pairs.state_labels),
            counts=None,
            factors=None,
            counted_shares=None,
            n_unseen=0,
            notes=notes,
        )

    @classmethod
    def from_saved_fields(cls, saved: dict[str, Any]) -> Self:
        mdp = cls.__new__(cls)
        vars(mdp).update({field.name: saved[field.name] for field in fields(cls)})
        vars(mdp).update(pair_rewards=frozen(mdp.pair_rewards))
        return mdp

    def replace(self, **changes: Any) -> Self:
        """Return a copy with another `discount`, `horizon`, `start`, `rewards` or `pair_rewards`.

        The copy shares the transitions, so it costs next to nothing.
        """
        discount, horizon = assembly.check_timing(
            changes.pop("discount", self.discount), changes.pop("horizon", self.horizon)
        )
        changed = copy.copy(self)
        vars(changed).update(discount=discount, horizon=horizon)
        for name, value in changes.items():
            if name == "start":
                vars(changed).update(start=assembly.check_start(value, self.states))
            elif name in ("rewards", "pair_rewards"):
                rewards = matrices.check_rewards(value, self.pairs, by_pair=name != "rewards")
                vars(changed).update(pair_rewards=frozen(rewards))
            else:
                raise InputError(f"replace() cannot change {name!r}; build a new MDP for that.")
        return changed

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
        for derived in ("ending", "arrivals"):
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
        return self.from_saved_fields(self.saved_fields() | {"n_unseen": 0})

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
        """Expected rewards of shape (S, A), with −inf for unavailable actions."""
        return self.pairs.to_grid(self.pair_rewards, -np.inf)

    @cached_property
    def ending(self) -> Floats:
        """Each pair's probability of ending the episode: 1 in a terminal state, usually else 0."""
        return chance_of_ending(self.pair_transitions)

    @cached_property
    def arrivals(self) -> Sparse:
        """The transitions transposed, as CSR (S, pairs): the pairs that lead to each state."""
        return self.pair_transitions.T.tocsr()

    def pair_q(self, ahead: Floats) -> Floats:
        """Return each pair's r + discount × E V(next state), where V is `ahead`."""
        expected: Floats = self.pair_transitions @ ahead
        return self.pair_rewards + self.discount * expected

    def start_distribution(self, start: Any = None) -> Floats:
        """Return `start`, else this MDP's own, else the uniform one over non-terminal states."""
        chosen = self.start if start is None else assembly.check_start(start, self.states)
        if chosen is None:
            open_states = ~self.terminal | self.terminal.all()
            return np.asarray(open_states / open_states.sum())
        return chosen

    def __repr__(self) -> str:
        sizes = [(self.n_states, "state"), (self.n_actions, "action")]
        parts = [counted(*size) for size in sizes]
        parts += [counted(self.pair_transitions.nnz, "transition")]
        parts += [f"discount={self.discount:g}"] + [f"horizon={self.horizon}"] * bool(self.horizon)
        return f"MDP({', '.join(parts)})"
