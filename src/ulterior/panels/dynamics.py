"""How a model's state variables move, and the counting of their moves in a panel.

Variables move independently, given what each depends on:

    P(s' | s, a) = (1 − P(end | s, a)) × Π over the variables v of P_v(s'_v | given_v(s, a))
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from ulterior.core.arrays import combined, distinct, members, offsets_of, segment_of
from ulterior.core.errors import InputError, TooLargeError
from ulterior.core.resources import require_memory
from ulterior.core.text import listing
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.checking.stopping import check_ends_countable, outcomes
from ulterior.model.demonstrations import ENDED, UNKNOWN, Demonstrations
from ulterior.model.expressions import Expression, Rows, parse, quoted
from ulterior.model.factors import Factors
from ulterior.model.labels import LabelColumn, Labels
from ulterior.model.recipe import check_texts
from ulterior.panels.features import offered
from ulterior.panels.model_file import ModelFile, at_key
from ulterior.panels.reading import holds, rows_for
from ulterior.panels.variables import Counted, Domain, action_apart, texts_of, uncensored

MOST_STATES = 5_000_000
ENDING = "ends_given"
"""The key of the counted chance of ending, among those of the variables."""

BYTES_FOR_A_TERM = 70


@dataclass(frozen=True)
class Dynamics:
    """A model's variables and how they move. A state is a row of codes, one for each variable.

    Attributes:
        counted: The distributions, by the key of their section.
        is_sure: For each action, whether it was seen always to end the episode, or never to.
    """

    model: ModelFile
    actions: Labels
    domains: list[Domain]
    counted: dict[str, Counted] = field(default_factory=dict)
    is_sure: Bools | None = None

    def rows(self, codes: Ints, actions: Ints | None = None, step: Any = None) -> Rows:
        """Return states, or pairs, for expressions."""
        at = {domain.variable.name: n for n, domain in enumerate(self.domains)}

        def place(row: Any) -> str:
            taken = -1 if actions is None else actions[row]
            action = f", action {self.actions[taken]!r}" if taken >= 0 else ""
            return f"in the state {self._written(codes[row : row + 1])[0]}{action}"

        return rows_for(
            self.model,
            len(codes),
            lambda name: self.domains[at[name]].column(codes[:, at[name]]),
            None if actions is None else LabelColumn(actions, self.actions),
            step,
            place,
        )

    def labels(self, codes: Ints) -> Labels:
        """Return the states' labels: "miles=5000, depot=north", or one variable's own values."""
        if len(self.domains) > 1:
            return Labels(len(codes), self._written(codes))
        values = self.domains[0].values[codes[:, 0]]
        is_whole = values.dtype.kind == "f" and not (values % 1).any() and abs(values).max() < 2**53
        return Labels(len(codes), values.astype(np.int64) if is_whole else values)

    def _written(self, codes: Ints) -> Any:
        parts = (
            np.strings.add(", " * (at > 0) + f"{domain.variable.name}=", texts_of(domain.values))
            for at, domain in enumerate(self.domains)
        )
        return reduce(operator.add, map(np.take, parts, codes.T))

    def terminal(self, codes: Ints) -> Bools:
        """Return whether each state ends the episode."""
        with at_key("terminal"):
            found = [holds(each, self.rows(codes)) for each in self.model.terminal]
        return reduce(np.logical_or, found, np.zeros(len(codes), np.bool_))

    def options(
        self, codes: Ints, steps: Sequence[int], is_reached: bool = True
    ) -> tuple[Ints, Ints, Bools]:
        """Return the state and the action of each pair, and whether it is on offer at each step.

        A terminal state has one pair, whose action is `END`.
        """
        is_listed = np.ones((len(codes), len(self.actions) + 1), np.bool_)
        is_listed[:, 0] = self.terminal(codes)
        is_listed[is_listed[:, 0], 1:] = False
        states, actions = is_listed.nonzero()
        actions, codes = (actions - 1).astype(np.int32), codes[states]
        rows = (self.rows(codes, actions, step) for step in steps)
        is_open = np.array(
            [offered(self.model, self.actions, each, states, actions, is_reached) for each in rows]
        )
        kept = is_open.any(axis=0)
        return states[kept], actions[kept], is_open[:, kept]

    def given(self, key: str, codes: Ints, actions: Ints, step: Any) -> list[Floats]:
        """Return what the distribution `key` depends on, for these pairs."""
        rows = self.rows(codes, actions, step)
        values = [each.values(rows) for each in self.given_to(key)]
        found = [
            value.codes.astype(np.float64) if isinstance(value, LabelColumn) else each.numbers(rows)
            for each, value in zip(self.given_to(key), values, strict=True)
        ]
        if key == ENDING and self.is_sure is not None:
            found[1:] = [np.where(self.is_sure[actions], 0, each) for each in found[1:]]
        return found

    def given_to(self, key: str) -> Sequence[Expression]:
        """Return the expressions on which the distribution `key` depends."""
        variables = self.model.variables
        if key != ENDING:
            return next(variable.given for variable in variables if variable.key == key)
        usual = [parse(quoted(variable.name)) for variable in variables]
        return [
            parse("action"),
            *(usual if self.model.ends_given is None else self.model.ends_given),
        ]

    def by_rule(self, at: int, codes: Ints, actions: Ints, step: Any) -> Ints:
        """Return the next codes of a variable that has a rule, or is fixed."""
        domain, rule = self.domains[at], self.domains[at].variable.next
        return domain.codes(rule, self.rows(codes, actions, step)) if rule else codes[:, at]

    def after_reset(self, at: int, codes: Ints, actions: Ints, step: Any) -> Ints:
        """Return the states from which a variable's step starts."""
        if (reset := self.domains[at].variable.reset) is None:
            return codes
        starts = codes.copy()
        starts[holds(reset, self.rows(codes, actions, step)), at] = 0
        return starts

    def moves(self, codes: Ints, actions: Ints, step: Any) -> tuple[Ints, list[Ints], Ints]:
        """Return each term's pair, each variable's next code, and the outcomes that it multiplies.

        What a pair's terms lack of 1 is its chance of ending the episode.
        """
        owners: Ints = np.arange(len(codes), dtype=np.int32)
        ahead: list[Ints] = []
        picked: list[Ints] = []
        if ENDING in self.counted:
            with at_key(ENDING):
                owners, outcome = self._outcomes(ENDING, codes, actions, step, owners)
            kept = self.counted[ENDING].outcomes[outcome] == 0
            owners, picked = owners[kept], [outcome[kept]]
            codes, actions = codes[owners], actions[owners]
        going_on, owners = owners, np.arange(len(codes), dtype=np.int32)
        for at, domain in enumerate(self.domains):
            variable = domain.variable
            with at_key(variable.key):
                if not variable.is_counted:
                    ahead.append(self.by_rule(at, codes, actions, step)[owners])
                    continue
                starts = self.after_reset(at, codes, actions, step)
                terms, outcome = self._outcomes(variable.key, starts, actions, step, owners)
            owners, own = owners[terms], self.counted[variable.key].outcomes[outcome]
            if variable.moves == "increments":
                own = np.clip(starts[owners, at] + own, 0, len(domain) - 1)
            ahead = [*(each[terms] for each in ahead), own]
            picked = [*(each[terms] for each in picked), outcome]
        firsts = offsets_of(np.array([len(each.outcomes) for each in self.counted.values()]))
        outcomes = np.empty((len(owners), len(picked)), np.int32)
        for at, each in enumerate(picked):
            outcomes[:, at] = firsts[at] + each
        return going_on[owners], ahead, outcomes

    def _outcomes(
        self, key: str, codes: Ints, actions: Ints, step: Any, owners: Ints
    ) -> tuple[Ints, Ints]:
        """Return each term once for each of a distribution's outcomes, and that outcome."""
        cells = self.counted[key].find(self.given(key, codes, actions, step), len(codes))
        if (cells < 0).any():
            rows = self.rows(codes, actions)
            names = listing(dict.fromkeys(each.text for each in self.given_to(key))) or "nothing"
            remedy = "Give it fewer things to depend on" + (
                ', use wider bins or moves = "increments", or give a rule' * (key != ENDING)
            )
            when = f", at step {step}" * self.model.uses_step(*self.given_to(key))
            raise InputError(
                f"given {names}, the panel never shows what follows {rows.places(cells < 0)}"
                f"{when}, and nothing is invented. {remedy}. If an action is not on offer there, "
                "say so under [available]; if episodes end there, by terminal or episodes."
            )
        self.require_room(np.diff(self.counted[key].starts)[cells][owners].sum(), len(codes))
        offsets, outcome = members(self.counted[key].starts, cells[owners])
        return segment_of(offsets), outcome.astype(np.int32)

    def require_room(self, n_terms: float, n_states: float, about: str = "more than") -> None:
        """Raise if a model of this size is too large, with the variable to coarsen."""
        largest, *others = sorted(self.domains, key=len, reverse=True)
        sizes = listing((f"{each.variable.name} has {len(each):,}" for each in others), 4)
        remedy = (
            f"Coarsen {largest.variable.key}, which has {len(largest):,} values"
            f"{f' ({sizes})' * bool(others)}: give it fewer bins, or a greater width."
        )
        if n_states > MOST_STATES:
            raise TooLargeError(
                f"The model has {about} {n_states:,.0f} states, and the most is {MOST_STATES:,}. "
                + remedy
            )
        job = f"A model of {about} {n_states:,.0f} states and {n_terms:,.0f} transitions"
        require_memory(BYTES_FOR_A_TERM * float(n_terms), job, remedy)


def count_moves(
    dynamics: Dynamics,
    seen: Ints,
    log: Demonstrations,
    going_on: Bools,
    place: Callable[[Any], str],
) -> tuple[Dynamics, Factors | None]:
    """Return the dynamics with their distributions, and the counts of those, as yet with no terms.

    `seen` holds the codes of the log's states. Rules and fixed variables are checked instead.
    After the steps in `going_on`, the episode did not end, though its next row is left out.
    """
    model, terminal = dynamics.model, dynamics.terminal(seen)
    if log.episodes == "ended":
        known = np.where(going_on, log.states, log.next_states)
        check_ends_countable(log.replace(next_states=known), terminal)
    ahead, weights = outcomes(log, model.horizon, terminal), log.counted_weights(slice(None))
    rows = np.flatnonzero(((ahead != UNKNOWN) | going_on) & ~terminal[log.states] & (weights > 0))
    if not len(rows) and any(variable.is_counted for variable in model.variables):
        raise InputError(
            "No row of the panel is followed by the next step of its episode, so no move can be "
            "counted. Name the episode and the step under [columns], and let the steps rise by 1."
        )
    # Expressions are evaluated once for each distinct case, and not for each row.
    keys = [log.states, log.actions] + [log.steps] * model.moves_vary
    examples, cases = combined([key[rows] for key in keys], len(rows))
    states, actions, steps = (of[rows[examples]] for of in (log.states, log.actions, log.steps))
    codes, unseen = seen[states], going_on[rows]
    ends = (ahead[rows] == ENDED) & ~unseen
    dynamics = replace(dynamics, counted={})
    starts, picked = [0], []

    def count(key: str, given: list[Floats], outcome: Ints, kept: Any = slice(None)) -> None:
        dynamics.counted[key], places = Counted.of(given, cases[kept], outcome[kept])
        picked.append(np.full(log.n_steps, -1, np.int32))
        picked[-1][rows[kept]] = starts[-1] + places
        starts.extend(starts[-1] + dynamics.counted[key].starts[1:])

    for key, expression in model.of_moves():
        with at_key(key):
            check_texts(expression, dynamics.rows(codes, actions, steps))
    if ends.any():
        shown = np.zeros((2, len(dynamics.actions)), np.bool_)
        shown[ends.astype(np.int8), log.actions[rows]] = True
        dynamics = replace(dynamics, is_sure=~(shown[0] & shown[1]))
        with at_key(ENDING):
            count(ENDING, dynamics.given(ENDING, codes, actions, steps), ends.astype(np.int32))
    if (unseen := unseen | ends).any():
        rows, (moved, cases) = rows[~unseen], distinct(cases[~unseen])
        codes, actions, steps = codes[moved], actions[moved], steps[moved]
    arrives = terminal[ahead[rows]]
    for at, domain in enumerate(dynamics.domains):
        variable, after = domain.variable, seen[:, at][ahead[rows]]
        # A terminal row's other values are often fillers, which say nothing of how they move.
        fillers = arrives & (variable.name in model.beside_terminal)
        with at_key(variable.key):
            if variable.is_counted:
                begun = dynamics.after_reset(at, codes, actions, steps)
                given = dynamics.given(variable.key, begun, actions, steps)
                cells, kept = combined(given, len(codes))[1][cases], ~fillers
                if fillers.any():  # Unless the distribution has nothing else.
                    kept |= np.bincount(cells, kept)[cells] == 0
                taken = actions[cases]
                if variable.moves == "increments":
                    before = begun[:, at][cases]
                    # An end bin holds a variable back, whatever the action.
                    free = kept & ((after != before) | ((after > 0) & (after < len(domain) - 1)))
                    _check_pooling(dynamics, cells[free], taken[free], (after - before)[free])
                    kept[kept] = uncensored(cells[kept], before[kept], after[kept], len(domain))
                    after = after - before
                else:
                    _check_pooling(dynamics, cells[kept], taken[kept], after[kept])
                if variable.reset and not variable.is_binned:
                    resets = holds(variable.reset, dynamics.rows(codes, actions, steps))[cases]
                    domain.check_reset(cells[kept], after[kept], resets[kept])
                count(variable.key, given, after, slice(None) if kept.all() else kept)
                continue
            due = dynamics.by_rule(at, codes, actions, steps)[cases]
            if (wrong := (due != after) & ~fillers).any():
                row = wrong.argmax()
                said, was = texts_of(domain.values[[due[row], after[row]]])
                raise InputError(
                    f"after {place(rows[row])} it should be {said}, but it is {was}. Correct the "
                    'model or the panel, or let moves = "counted".'
                )
    if not starts[-1]:
        return dynamics, None
    ones, none = np.ones(starts[-1]), np.zeros(0, np.int32)
    return dynamics, Factors(np.array(starts), ones, ones, none, none, np.array(picked)).recounted(
        weights
    )


def _check_pooling(dynamics: Dynamics, cells: Ints, actions: Ints, moves: Ints) -> None:
    if (apart := action_apart(cells, actions, moves)) is not None:
        raise InputError(
            f"in the panel its moves after action {dynamics.actions[apart]!r} are quite unlike the "
            'others, but the model pools them. Add "action" to given; or if an action starts it '
            "afresh, say which by reset."
        )
