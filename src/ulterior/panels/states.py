"""From a panel's rows to an MDP whose states are made of variables, and the decisions in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import combined, members, offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.types import Bools, Ints
from ulterior.io.steps.logs import StepFormat, StepTable
from ulterior.model.demonstrations import UNKNOWN, Demonstrations
from ulterior.model.expressions import Expression
from ulterior.model.factors import Factors
from ulterior.model.labels import LabelColumn, Labels
from ulterior.model.mdp import MDP
from ulterior.model.pairs import Pairs
from ulterior.panels.dynamics import BYTES_FOR_A_TERM, ENDING, Dynamics, count_moves
from ulterior.panels.episodes import History, observed
from ulterior.panels.features import Reading, actions_in, changed, times_taken
from ulterior.panels.model_file import ModelFile, at_key
from ulterior.panels.reading import PanelRows
from ulterior.panels.search import Moves, Search
from ulterior.panels.variables import Counted, Domain


@dataclass(frozen=True, eq=False)
class StateSpace(Saveable):
    """States made of variables.

    Attributes:
        values: Each variable's values, or the lower edges of its bins.
        codes: Each state's place among those, shape (states, variables).
        counted, is_sure: See `Dynamics`.
    """

    values: tuple[NDArray[Any], ...]
    codes: Ints
    counted: dict[str, Counted]
    is_sure: Bools | None

    def dynamics(self, model: ModelFile, actions: Labels) -> Dynamics:
        domains = list(map(Domain, model.variables, self.values))
        return Dynamics(model, actions, domains, self.counted, self.is_sure)

    def variables(self, model: ModelFile) -> dict[str, NDArray[Any]]:
        named = zip(model.variables, self.values, self.codes.T, strict=True)
        return {variable.name: values[codes] for variable, values, codes in named}

    def categories(self, model: ModelFile) -> dict[str, Labels]:
        """Return the values of the variables that hold text."""
        named = zip(model.variables, self.values, strict=True)
        return {each.name: Labels(len(of), of) for each, of in named if of.dtype.kind == "U"}

    def after(self, model: ModelFile, mdp: MDP, changes: Mapping[str, Expression]) -> Reading:
        """Return the same MDP, whose features see other values of some variables."""
        dynamics, pairs = self.dynamics(model, mdp.actions), mdp.pairs
        ending = dynamics.given_to(ENDING) if ENDING in self.counted else []
        for key, expression in [
            *((ENDING, each) for each in ending),
            *model.of_moves(),
            *model.of_states(),
            *model.of_offers(),
        ]:
            for name in {*map(model.meaning, expression.names)} & {*map(model.meaning, changes)}:
                if not key.startswith(f"states.{name}."):
                    raise InputError(
                        f"{key} depends on {name}, so a change to it would lead to other states. "
                        "Predict on a table that holds the new values instead."
                    )
        rows = dynamics.rows(self.codes[pairs.states], pairs.actions)
        return Reading(self, mdp, changed(rows, changes))


def read_states(
    panel: PanelRows,
    model: ModelFile,
    form: StepFormat,
    fitted: tuple[StateSpace, MDP, Demonstrations] | None = None,
    with_choices: bool = True,
) -> Reading:
    """Return the states that a panel's own can reach, and their transitions.

    Args:
        fitted: For new rows, a fit's states, MDP and decisions. Its bins and counted moves
            hold, and its states come first, in their own order.
    """
    follows = (with_choices and not model.is_one_shot) or any(v.initial for v in model.variables)
    read, history, origin = panel.read, None, form.first_step or 0
    if model.horizon and not ("step" in read.numbers or "episode" in read.labels):
        raise InputError(
            f"horizon is {model.horizon}, so the time of each row matters, but {read.table.name} "
            "has no step column. Add one, and name it under [columns]."
        )
    if follows or "step" in read.numbers:
        history = History.of(panel, model, form.first_step)
    if history:
        read.numbers["step"] = history.of_fitted(history.time.steps) + float(origin)
        read, form = replace(read, dated=set()), replace(form, first_step=origin)
    steps = StepTable(read, form, model.horizon, follows)
    dynamics = Dynamics(model, Labels(0), list(map(Domain, model.variables)))
    dynamics = fitted[0].dynamics(model, fitted[1].actions) if fitted else dynamics
    factors = fitted[1].factors if fitted else None
    order, times = np.arange(read.n_rows)[steps.time.order], steps.time.steps * bool(model.horizon)
    seen, states, blank_at_end = observed(dynamics, read, steps.time, history)
    terminal, numbered, log = dynamics.terminal(seen), Labels(len(seen)), None
    if terminal.all() and not fitted:
        raise InputError(
            f"terminal is {' or '.join(repr(each.text) for each in model.terminal)}, which holds "
            "in every row. Give a condition that holds only where episodes end."
        )
    if with_choices:
        read.labels["state"] = LabelColumn(np.empty_like(states), numbered)
        read.labels["state"].codes[order] = states
        chosen = steps.choices(numbered, terminal)
        dynamics = dynamics if fitted else replace(dynamics, actions=actions_in(chosen, model))
        log, kept = steps.under(chosen, numbered, dynamics.actions, terminal)
        order = np.arange(read.n_rows)[kept]
        if not (fitted or model.is_one_shot):
            going_on = np.zeros(log.n_steps, np.bool_)
            if history and log.episodes == "ended":
                going_on = history.going_on()[order]
            dynamics, factors = count_moves(
                dynamics, seen, log, going_on, lambda row: read.place(order[row])
            )
            log = log.replace(episodes="cut") if going_on.any() else log  # Now that it is counted.
    else:
        steps.time.check_horizon(~terminal[states], lambda row: read.place(order[row]))

    examples = combined([states, times], len(states))[0]
    seeds = [
        *(_seeds_of(model, fitted) if fitted else []),
        (seen[states[examples]], times[examples]),
    ]
    search = Search(dynamics, *map(np.concatenate, zip(*seeds, strict=True)))
    codes, places, pairs, moves, offered, built_from = search.run(
        len(fitted[0].codes) if fitted else 0
    )
    renamed = np.full(len(seen) + 1, UNKNOWN, np.int32)
    renamed[states[examples]] = places[-len(examples) :]
    with at_key("final_values"):
        final = model.final_values and model.final_values.numbers(dynamics.rows(codes)).copy()
    values = tuple(each.values for each in dynamics.domains)
    found = Reading(
        StateSpace(values, codes, dynamics.counted, dynamics.is_sure),
        mdp_of(
            model, pairs, moves, factors, offered=offered, final_values=final, built_from=built_from
        ),
        dynamics.rows(codes[pairs.states], pairs.actions),
        blank_at_end=blank_at_end,
    )
    if log is None:
        rows = order.argsort()
        rows = rows[~terminal[states[rows]]]
        offsets, options = members(pairs.offsets, renamed[states[rows]])
        rows = rows[segment_of(offsets)]
        if offered is not None:
            is_open = offered[times[rows], options]
            rows, options = rows[is_open], options[is_open]
        return found._replace(asked=(read.records(order[rows]), options, times[rows]))
    ahead = np.full_like(log.states, UNKNOWN) if model.is_one_shot else renamed[log.next_states]
    log = log.replace(states=renamed[log.states], next_states=ahead)
    taken = times_taken(model, found.mdp, log, lambda row: read.place(order[row]))
    return found._replace(rows=replace(found.rows, weights=taken), log=log)


def _seeds_of(model: ModelFile, fitted: tuple[StateSpace, MDP, Demonstrations]) -> list[Any]:
    """Return all of a fit's states, at the end of time; and then those that it saw, with when."""
    codes, log = fitted[0].codes, fitted[2]
    times = log.steps * bool(model.horizon)
    seen = combined([log.states, times], log.n_steps)[0]
    return [
        (codes, np.full(len(codes), model.horizon or 0)),
        (codes[log.states[seen]], times[seen]),
    ]


def mdp_of(
    model: ModelFile,
    pairs: Pairs,
    moves: Iterable[Moves] = (),
    factors: Factors | None = None,
    **timed: Any,
) -> MDP:
    """Return the MDP with these moves for each step, or for all. With none, every choice ends."""
    layers: list[Moves] = []
    layer_at, size = [], len(pairs) * np.int64(pairs.n_states)
    for terms in moves:
        if not (layers and all(map(np.array_equal, terms, layers[-1]))):
            layers.append(terms)
            needed = BYTES_FOR_A_TERM * float(sum(len(each.pairs) for each in layers))
            require_memory(
                needed, "A table of each step's transitions", "Give the variables fewer bins."
            )
        layer_at.append(len(layers) - 1)
    by_layer = [
        at * size + each.pairs * np.int64(pairs.n_states) + each.ahead
        for at, each in enumerate(layers)
    ]
    keys, entries = np.unique(
        np.concatenate([np.zeros(0, np.int64), *by_layer]), return_inverse=True
    )
    chances = np.ones(len(keys))
    if factors is not None:
        outcomes = np.concatenate([each.outcomes for each in layers])
        factors = replace(factors, entries=entries.astype(np.int32), outcomes=outcomes)
        chances = factors.products(len(keys))
    owners, ahead = np.divmod(keys, pairs.n_states)
    shape = max(len(layers), 1) * len(pairs), pairs.n_states
    starts = offsets_of(np.bincount(owners, minlength=shape[0]))
    matrix = sparse.csr_array((chances, ahead.astype(np.int32), starts.astype(np.int32)), shape)
    timing = model.discount * (not model.is_one_shot), model.horizon if model.variables else None
    timed["layers"] = np.array(layer_at) if len(layers) > 1 else None
    return MDP.of_pairs(pairs, matrix, *timing, factors, **timed)
