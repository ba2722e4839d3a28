"""From a panel's rows to an MDP whose states are made of variables, and the decisions in it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import Saveable
from ulterior.core.arrays import members, segment_of
from ulterior.core.errors import InputError
from ulterior.core.types import Bools, Ints
from ulterior.io.steps.logs import StepFormat, StepTable
from ulterior.io.steps.timeline import Timeline
from ulterior.io.tables.records import Records
from ulterior.model.checking import assembly
from ulterior.model.demonstrations import UNKNOWN, Demonstrations
from ulterior.model.expressions import Expression, parse, quoted
from ulterior.model.labels import LabelColumn, Labels
from ulterior.model.mdp import MDP
from ulterior.model.pairs import END, Pairs
from ulterior.panels.dynamics import Dynamics, count_moves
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
    fitted: tuple[StateSpace, Labels, Demonstrations] | None = None,
    with_choices: bool = True,
) -> Reading:
    """Return the states that a panel's own can reach, and their transitions.

    Args:
        fitted: For new rows, a fit's states, actions and decisions. Its bins and counted moves
            hold, and its states come first, in their own order.
    """
    follows = (with_choices and not model.is_one_shot) or any(v.initial for v in model.variables)
    steps = StepTable(read, form, model.horizon, follows)
    dynamics = Dynamics(model, Labels(0), list(map(Domain, model.variables)))
    dynamics = fitted[0].dynamics(model, fitted[1]) if fitted else dynamics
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
            dynamics, _ = count_moves(dynamics, seen, log, lambda row: read.place(order[row]))
    else:
        steps.time.check_horizon(~terminal[states], lambda row: read.place(order[row]))

    examples = combined([states, times], len(states))[0]
    seeds = [
        *(_seeds_of(model, fitted) if fitted else []),
        (seen[states[examples]], times[examples]),
    ]
    search = Search(dynamics, *map(np.concatenate, zip(*seeds, strict=True)))
    codes, places, pairs, moves = search.run(len(fitted[0].codes) if fitted else 0)
    renamed = np.full(len(seen) + 1, UNKNOWN, np.int32)
    renamed[states[examples]] = places[-len(examples) :]
    values = tuple(each.values for each in dynamics.domains)
    found = Reading(
        StateSpace(values, codes, dynamics.counted, dynamics.is_sure),
        mdp_of(model, pairs, moves, list(dynamics.counted.values())),
        dynamics.rows(codes[pairs.states], pairs.actions),
    )
    if log is None:
        rows = order.argsort()
        rows = rows[~terminal[states[rows]]]
        offsets, options = members(pairs.offsets, renamed[states[rows]])
        rows = rows[segment_of(offsets)]
        return found._replace(asked=(read.records(order[rows]), options, times[rows]))
    ahead = np.full_like(log.states, UNKNOWN) if model.is_one_shot else renamed[log.next_states]
    log = log.replace(states=renamed[log.states], next_states=ahead)
    taken = times_taken(model, pairs, log, lambda row: read.place(order[row]))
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


def _seeds_of(model: ModelFile, fitted: tuple[StateSpace, Labels, Demonstrations]) -> list[Any]:
    """Return all of a fit's states, at the end of time; and then those that it saw, with when."""
    codes, log = fitted[0].codes, fitted[2]
    times = log.steps * bool(model.horizon)
    seen = combined([log.states, times], log.n_steps)[0]
    return [
        (codes, np.full(len(codes), model.horizon or 0)),
        (codes[log.states[seen]], times[seen]),
    ]


def mdp_of(model: ModelFile, pairs: Pairs, moves: list[Moves], counted: list[Counted]) -> MDP:
    if not moves:
        deciding = np.flatnonzero(pairs.actions != END)
        moves, counted = [Moves(deciding, pairs.states[deciding], [])], []
    terms = moves[0]
    chances = np.ones(len(terms.pairs))
    for each, outcomes in zip(counted, terms.outcomes, strict=True):
        chances *= np.append(each.shares, 1)[outcomes]
    rows = assembly.rows_from_entries(
        pairs.states[terms.pairs],
        pairs.actions[terms.pairs],
        terms.ahead,
        chances,
        None,
        (pairs.state_labels, pairs.action_labels),
    )
    horizon = model.horizon if model.variables else None
    discount = model.discount * (not model.is_one_shot)
    return MDP.from_rows(rows, discount=discount, horizon=horizon, terminal=pairs.terminal)
