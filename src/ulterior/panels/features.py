"""A model's features and availability, on the options that its states offer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ulterior.core.archive.file import Saveable
from ulterior.core.errors import InputError
from ulterior.core.resources import require_memory
from ulterior.core.text import listing, name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.io.tables.records import Records
from ulterior.model.demonstrations import Demonstrations
from ulterior.model.expressions import Column, Expression, Rows
from ulterior.model.features import Features
from ulterior.model.labels import Labels, label_array, label_key
from ulterior.model.mdp import MDP
from ulterior.model.recipe import FeatureRecipe, check_texts
from ulterior.panels.model_file import TIMES, ModelFile, at_key, feature_key
from ulterior.panels.reading import holds, rows_for, some

_ANY_ACTION, _EVERYWHERE = -1, -2


class Reading(NamedTuple):
    """What a panel gave.

    Attributes:
        space: Its `StateSpace` or `ChoiceSets`.
        rows: The MDP's pairs, for expressions.
        log: The decisions, if they were read.
        asked: Otherwise, for each option in each row, the row's record, the pair and the step.
        blank_at_end: The variables that terminal rows leave blank.
    """

    space: Any
    mdp: MDP
    rows: Rows
    log: Any = None
    asked: Any = None
    blank_at_end: frozenset[str] = frozenset()


def actions_in(read: Records, model: ModelFile) -> Labels:
    """Return the actions that were taken, and any others that [available] names."""
    codes, seen = read.labels["action"]
    if len(seen) > 2 and not model.is_long and (counts := np.bincount(codes + 1)[1:]).min() == 1:
        row = (codes == counts.argmin()).argmax()
        read.table.say(
            f"{read.place(row)}: the action {seen[codes[row]]!r} is taken nowhere else. If that is "
            "a slip, correct it: every decision is taken to have had it on offer."
        )
    named = [action for action in model.available if seen.find_written([action])[0] < 0]
    for action in named:
        read.table.say(f"available.{action}: that action is never chosen.{seen.suggest(action)}")
    whole = [int(action) if action.lstrip("-").isdecimal() else action for action in named]
    actions = seen.union(Labels(len(named), label_array(whole)))
    for key, expression in [*model.of_choices(), *model.of_moves()]:
        for column, value in expression.matches() if actions.values.dtype.kind == "i" else ():
            is_number = model.meaning(column.value) == "action" and not isinstance(value, str)
            if is_number and value not in actions.values:
                raise _no_such_action(key, label_key(value), actions)
    return actions


def _no_such_action(key: str, action: str, actions: Labels) -> InputError:
    return InputError(
        f"{key}: there is no action {action!r}.{actions.suggest(action)} The actions are "
        f"{listing(map(repr, actions), 12)}. If it was on offer and never chosen, list it under "
        "[available]."
    )


def _action_codes(model: ModelFile, actions: Labels) -> Mapping[str | None, int]:
    """Return the index of each action that the model names, or say which is unknown."""
    named = [(f"available.{action}", action) for action in model.available]
    named += [(f"features.{n}.{a}", a) for n, of in model.features.items() for a in of if a]
    found = actions.find_written([action for _, action in named])
    for (key, action), code in zip(named, found, strict=True):
        if code < 0:
            raise _no_such_action(key, action, actions)
    return {action: int(code) for (_, action), code in zip(named, found, strict=True)}


def times_taken(
    model: ModelFile, mdp: MDP, log: Demonstrations, place: Callable[[Any], str]
) -> Floats:
    """Return how often each pair was taken, or name a choice that was not on offer."""
    taken = mdp.pairs.find(log.states, log.actions)
    if mdp.offered is not None:
        taken[~mdp.offered[log.steps.clip(max=len(mdp.offered) - 1), taken]] = -1
    if taken.min() < 0:
        codes = _action_codes(model, mdp.actions)
        action = next(key for key in model.available if codes[key] == log.actions[taken.argmin()])
        raise InputError(
            f"{place(taken.argmin())}: action {action} is chosen, but available.{action} is "
            f"{model.available[action].text!r}, which is false there. Correct one or the other."
        )
    return np.bincount(taken, minlength=len(mdp.pairs)).astype(np.float64)


def offered(
    model: ModelFile,
    labels: Labels,
    rows: Rows,
    states: Ints,
    actions: Ints,
    is_reached: bool = True,
) -> Bools:
    """Return which options are available. `rows` has a row for each.

    A state with none is an error; unless it need not be reached, when it is given them all.
    """
    kept, codes = np.ones(rows.count, np.bool_), _action_codes(model, labels)
    for action, condition in model.available.items():
        with at_key(f"available.{action}"):
            at = np.flatnonzero(actions == codes[action])
            kept[at] = holds(condition, some(rows, at))
    if (stuck := (np.bincount(states, kept) == 0)[states]).any() and is_reached:
        where = rows.place(stuck.argmax()).partition(", action ")[0]
        raise InputError(f"available: no action is on offer {where}. Leave at least one.")
    return np.asarray(kept | stuck)


@dataclass(frozen=True, eq=False)
class PanelFeatures(Saveable):
    """A recipe for each expression of the model's features. Those that share a name are one.

    Attributes:
        parts: Each recipe, after its key and the action that it is for. A feature that depends on
            the action is 0 in a terminal state, as is one of a variable that is blank there.
    """

    parts: tuple[tuple[str, int, FeatureRecipe], ...]

    @classmethod
    def found(cls, model: ModelFile, reading: Reading) -> Self:
        """Return the recipes, with the categories found among a panel's pairs."""
        codes, parts = _action_codes(model, reading.mdp.actions), []
        rows_at = _scopes(model, reading.rows, reading.mdp.pairs.actions)
        for key, condition in [*model.of_states(), *model.of_offers()]:
            with at_key(key):
                check_texts(condition, reading.rows)

        def part(name: str, action: str | None, known: dict[str, tuple[str, ...]]) -> FeatureRecipe:
            expression = model.features[name][action]
            with at_key(feature_key(name, action)):
                product = [(name, [(expression.text, None)])]
                own = rows_at(scope(name, action), expression.names)[1]
                return FeatureRecipe.found(product, lambda _: own, known)

        def scope(name: str, action: str | None) -> int:
            uses = map(model.meaning, model.features[name][action].names)
            unknown_at_end = {"action", *reading.blank_at_end}.intersection(uses)
            return codes[action] if action else _ANY_ACTION if unknown_at_end else _EVERYWHERE

        for name, by_action in model.features.items():
            recipes = {action: part(name, action, {}) for action in by_action}
            found = [recipe.categories for recipe in recipes.values() if recipe.categories]
            if len(found) > 1 and all(len(each) == 1 for each in found):
                # The actions share the weights, so they must share the baseline too.
                shared = tuple(
                    dict.fromkeys(c for each in found for of in each.values() for c in of)
                )
                recipes = {
                    a: part(name, a, dict.fromkeys(r.categories, shared))
                    for a, r in recipes.items()
                }
            parts += [(feature_key(name, a), scope(name, a), each) for a, each in recipes.items()]
        return cls(tuple(parts))

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for *_, recipe in self.parts for name in recipe.names))

    def remarks(self) -> list[str]:
        """Return what a reader of the weights needs to know."""
        return list(dict.fromkeys(said for *_, recipe in self.parts for said in recipe.remarks()))

    def of(self, model: ModelFile, found: Reading) -> Features:
        """Return the features of the pairs that a panel gave."""
        pairs, position = found.mdp.pairs, {name: at for at, name in enumerate(self.names)}
        timed = {
            position[name]
            for *_, recipe in self.parts
            if _is_timed(model, recipe.uses())
            for name in recipe.names
        }
        size = 8.0 * len(pairs) * (len(position) + len(timed) * (model.horizon or 0))
        job = f"A table of {len(position):,} features for {len(pairs):,} pairs"
        require_memory(size, job, "Use fewer categories.")
        rows_at = _scopes(model, found.rows, pairs.actions)
        matrix = np.zeros((len(pairs), len(position)))
        by_step = {column: np.zeros((model.horizon or 0, len(pairs))) for column in sorted(timed)}
        for key, scope, recipe in self.parts:
            at, rows = rows_at(scope, recipe.uses())
            with at_key(key):
                for name, values in zip(recipe.names, recipe.columns(rows), strict=True):
                    column = by_step.get(position[name], matrix.T[None, position[name]])
                    column[:, at] = values.reshape(-1, len(at)) if len(at) else 0
        return Features.checked(pairs, matrix, self.names, True, None, by_step)

    def with_constant(self) -> Self:
        """Return these features and a 1 for each decision."""
        one = FeatureRecipe(("constant",), ((("1", None),),), {})
        return replace(self, parts=(*self.parts, ("features.constant", _ANY_ACTION, one)))


def _is_timed(model: ModelFile, names: Sequence[str]) -> bool:
    return bool(model.variables) and any(model.meaning(name) in TIMES for name in names)


def _scopes(model: ModelFile, rows: Rows, actions: Ints) -> Callable[..., tuple[Ints, Rows]]:
    """Return what gives a scope's pairs and their rows: once for each step, if `names` use that."""

    @cache
    def scoped(scope: int, is_timed: bool) -> tuple[Ints, Rows]:
        at = np.flatnonzero(actions == scope if scope >= 0 else actions > scope)
        if not is_timed:
            return at, some(rows, at)
        horizon = model.horizon or 0
        job = f"A feature of {len(at):,} pairs at each of {horizon:,} steps"
        require_memory(40.0 * len(at) * horizon, job, "Use a shorter horizon, or fewer bins.")
        pairs, steps = some(rows, np.tile(at, horizon)), np.repeat(np.arange(horizon), len(at))

        def place(row: Any) -> str:
            return f"{pairs.place(row)}, at step {steps[row]}"

        timed = rows_for(model, pairs.count, pairs.column, pairs.column("action"), steps, place)
        return at, replace(timed, weights=pairs.weights)

    return lambda scope, names: scoped(scope, _is_timed(model, names))


def changed(rows: Rows, changes: Mapping[str, Expression]) -> Rows:
    """Return rows in which some columns have new values, each worked out from the old ones."""
    by_key = {name_key(name): expression for name, expression in changes.items()}

    @cache
    def column(name: str) -> Column:
        expression = by_key.get(name_key(name))
        return rows.column(name) if expression is None else expression.values(rows)

    return replace(rows, column=column)
