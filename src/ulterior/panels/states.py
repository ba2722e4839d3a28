"""From a panel's rows to an MDP whose states are made of variables, and the decisions in it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import members, offsets_of, segment_of
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.types import Bools, Ints
from ulterior.io.steps.logs import StepFormat, StepTable
from ulterior.io.steps.timeline import Timeline
from ulterior.io.tables.records import Records
from ulterior.model.demonstrations import UNKNOWN, Demonstrations
from ulterior.model.expressions import Expression, parse, quoted
from ulterior.model.factors import Factors
from ulterior.model.labels import LabelColumn, Labels
from ulterior.model.mdp import MDP
from ulterior.model.pairs import Pairs
from ulterior.panels.dynamics import BYTES_FOR_A_TERM, Dynamics, count_moves
from ulterior.panels.features import Reading, actions_in, changed, times_taken
from ulterior.panels.model_file import ModelFile, at_key
from ulterior.panels.reading import columns_of, combined, table_rows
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

    def after(self, model: ModelFile, mdp: MDP, changes: Mapping[str, Expression]) -> Reading:
        """Return the same MDP, whose features see other values of some variables."""
        available = [(key, each) for key, each in model.of_choices() if key.startswith("available")]
        for key, expression in [*model.of_moves(), *model.of_states(), *available]:
            for name in {*map(model.meaning, expression.names)} & {*map(model.meaning, changes)}:
                if not key.startswith(f"states.{name}."):
                    raise InputError(
                        f"{key} depends on {name}, so a change to it would lead to other states. "
                        "Predict on a table that holds the new values instead."
                    )
        dynamics, pairs = self.dynamics(model, mdp.actions), mdp.pairs
        rows = dynamics.rows(self.codes[pairs.states], pairs.actions)
        return Reading(self, mdp, changed(rows, changes))


def read_states(
    read: Records,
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
    steps = StepTable(read, form, model.horizon, follows)
    dynamics = Dynamics(model, Labels(0), list(map(Domain, model.variables)))
    dynamics = fitted[0].dynamics(model, fitted[1].actions) if fitted else dynamics
    factors = fitted[1].factors if fitted else None
    order, times = np.arange(read.n_rows)[steps.time.order], steps.time.steps * bool(model.horizon)
    seen, states = _observed(dynamics, read, steps.time, order)
    terminal, numbered, log = dynamics.terminal(seen), Labels(len(seen)), None
    if with_choices:
        read.labels["state"] = LabelColumn(np.empty_like(states), numbered)
        read.labels["state"].codes[order] = states
        chosen = steps.choices(numbered, terminal)
        dynamics = dynamics if fitted else replace(dynamics, actions=actions_in(chosen, model))
        log, kept = steps.under(chosen, numbered, dynamics.actions, terminal)
        order = np.arange(read.n_rows)[kept]
        if not (fitted or model.is_one_shot):
            dynamics, factors = count_moves(dynamics, seen, log, lambda row: read.place(order[row]))
    else:
        steps.time.check_horizon(~terminal[states], lambda row: read.place(order[row]))

    examples = combined([states, times], len(states))[0]
    seeds = [
        *(_seeds_of(model, fitted) if fitted else []),
        (seen[states[examples]], times[examples]),
    ]
    search = Search(dynamics, *map(np.concatenate, zip(*seeds, strict=True)))
    codes, places, pairs, moves, offered = search.run(len(fitted[0].codes) if fitted else 0)
    renamed = np.full(len(seen) + 1, UNKNOWN, np.int32)
    renamed[states[examples]] = places[-len(examples) :]
    with at_key("final_value"):
        final = model.final_value and model.final_value.numbers(dynamics.rows(codes)).copy()
    values = tuple(each.values for each in dynamics.domains)
    found = Reading(
        StateSpace(values, codes, dynamics.counted, dynamics.is_sure),
        mdp_of(model, pairs, moves, factors, offered=offered, final_values=final),
        dynamics.rows(codes[pairs.states], pairs.actions),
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


def _observed(dynamics: Dynamics, read: Records, time: Timeline, order: Ints) -> tuple[Ints, Ints]:
    """Return the distinct states of a panel's rows, and each row's, in the order of `time`."""
    model, firsts = dynamics.model, time.offsets[:-1]
    codes = np.zeros((read.n_rows, len(model.variables)), np.int32, order="F")
    for at, domain in enumerate(dynamics.domains):
        with at_key(domain.variable.key):
            if (source := domain.variable.initial) is None:
                source = parse(quoted(domain.variable.name))
                codes[:, at] = domain.codes(source, table_rows(model, read, time.order))
                continue
            if source.kind == "name" and model.meaning(source.value) not in columns_of(read):
                source = source._replace(kind="constant")  # A word that names no column is text.
            rows = table_rows(model, read, order[firsts], time.steps[firsts])
            codes[firsts, at] = domain.codes(source, rows)
    if built := [at for at, variable in enumerate(model.variables) if variable.initial]:
        if len(gaps := np.setdiff1d(np.flatnonzero(~time.continues), time.offsets[1:] - 1)):
            raise read.fault(
                order[gaps[0]],
                f"the next step is missing, so {model.variables[built[0]].key} cannot be built "
                "along this episode. Give it a column in place of initial, or end the episode.",
            )
        actions, labels = read.labels["action"]
        as_read, now = replace(dynamics, actions=labels), firsts
        while len(now := now[time.continues[now]]):  # One step of every episode at a time.
            before = codes[now], actions[order[now]], time.steps[now]
            now = now + 1
            for at in built:
                with at_key(f"{model.variables[at].key}.next"):
                    codes[now, at] = as_read.by_rule(at, *before)
    examples, states = combined(list(codes.T), len(codes))
    return np.ascontiguousarray(codes[examples]), states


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
