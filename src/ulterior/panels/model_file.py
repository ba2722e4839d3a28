"""A model file, read and checked before any data are."""

import numbers
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ulterior.core.checks import check_choice, check_count, check_positive
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.text import listing, name_key, suggestion
from ulterior.io.tables.columns import columns_in
from ulterior.model.checking.assembly import check_timing
from ulterior.model.demonstrations import Stopping
from ulterior.model.expressions import Expression, parse, quoted
from ulterior.model.labels import label_key

MOST_BINS = _LONGEST_HORIZON = 1_000_000
TIMES = ("step", "written step")
"""What the time from 0 means, and the step's column under its own name; see `meaning`."""

_SETTINGS = "discount horizon first_step where episodes ends_given terminal final_values"
_SECTIONS = "columns states features available"
_OF_A_VARIABLE = "width low bins moves given reset next initial"


@contextmanager
def at_key(key: str) -> Iterator[None]:
    """Say which key of the model a fault belongs to."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


@dataclass(frozen=True)
class Variable:
    """A state variable. Its attributes are its section's keys; with `next`, it moves by "rule"."""

    name: str
    moves: str
    width: float | None
    low: float
    bins: int | None
    given: tuple[Expression, ...]
    reset: Expression | None
    next: Expression | None
    initial: Expression | None

    @property
    def key(self) -> str:
        return f"states.{self.name}"

    @property
    def is_binned(self) -> bool:
        return bool(self.width or self.bins)

    @property
    def is_counted(self) -> bool:
        return self.moves in ("counted", "increments")

    @classmethod
    def of(cls, name: str, section: Any) -> Self:
        """Return the variable that a section `[states.name]` describes."""
        key, found = f"states.{name}", _table(f"states.{name}", section, _OF_A_VARIABLE)
        moves = found.get("moves", "counted")
        check_choice(f"{key}.moves", moves, ("counted", "increments", "fixed"))
        kind = "next" if "next" in found else f'moves = "{moves}"'
        needless = {"next": "moves given reset", 'moves = "fixed"': "given reset"}.get(
            kind, "initial"
        )
        for other in {*needless.split()} & found.keys():
            raise InputError(
                f"{key}.{other} is {found[other]!r}, but has no use with {kind}. Remove it."
            )
        low = found.get("low", 0.0)
        if "low" in found and not ("width" in found and _is_number(low)):
            raise InputError(f"{key}.low is {low!r}; give a finite number, and a width.")
        bins = check_count(f"{key}.bins", found["bins"], 2) if "bins" in found else None
        if bins and bins > MOST_BINS:
            raise InputError(f"{key}.bins is {bins:,}; give at most {MOST_BINS:,}.")
        if moves == "increments" and bins and "width" not in found:
            raise InputError(
                f"{key}.bins is {bins}, of equal counts, but increments need bins of one width. "
                'Give a width, or let moves = "counted".'
            )
        if "initial" in found and ("width" in found) != ("bins" in found):
            raise InputError(f"{key} has no column to find bins in. Give both width and bins.")
        usual = [quoted(name), "action"] if kind == 'moves = "counted"' else []
        return cls(
            name,
            "rule" if "next" in found else moves,
            check_positive(f"{key}.width", found["width"]) if "width" in found else None,
            float(low),
            bins,
            _expressions(f"{key}.given", found.get("given", usual)),
            *(_optional(found, each, f"{key}.") for each in ("reset", "next", "initial")),
        )


@dataclass(frozen=True)
class ModelFile:
    """A model file's contents. `docs/panels.md` gives the meaning of each key.

    Attributes:
        features: For each, its expression by the action's label, or under None for every action.
        may_add_constant: False if the file says `constant = false`.
    """

    discount: float
    horizon: int | None
    first_step: int | None
    where: Expression | None
    episodes: Stopping | None
    ends_given: tuple[Expression, ...] | None
    terminal: tuple[Expression, ...]
    final_values: Expression | None
    columns: dict[str, str]
    variables: tuple[Variable, ...]
    features: dict[str, dict[str | None, Expression]]
    available: dict[str, Expression]
    may_add_constant: bool

    @classmethod
    def of(cls, contents: Mapping[str, Any]) -> Self:
        """Return the model, or name the key at fault."""
        found = _table("", contents, f"{_SETTINGS} {_SECTIONS}")
        if "discount" not in found and "horizon" not in found:
            raise InputError("The model has no discount. Give a discount, a horizon, or both.")
        if "episodes" in found:
            check_choice("episodes", found["episodes"], ("cut", "ended"))
        first = found.get("first_step", 0)
        if not (_is_number(first) and first % 1 == 0 and abs(first) < 1e15):
            raise InputError(f"first_step is {first!r}; give a whole number of up to 15 digits.")
        columns = _table("columns", found.get("columns", {}), " ".join(columns_in("panel")))
        for ours, theirs in columns.items():
            if not isinstance(theirs, str):
                raise InputError(f"columns.{ours} is {theirs!r}; give a column's name, in quotes.")
        features = _table("features", found.get("features", {}))
        if removed := features.get("constant") is False:
            del features["constant"]
        if not features:
            raise InputError('The model has no [features]. Give at least one, as cost = "-price".')
        sections = _table("states", found.get("states", {}))
        variables = tuple(Variable.of(name, section) for name, section in sections.items())
        terminal = _expressions("terminal", found.get("terminal", []))
        model = cls(
            *check_timing(found.get("discount"), found.get("horizon")),
            int(first) if "first_step" in found else None,
            _optional(found, "where"),
            found.get("episodes"),
            _expressions("ends_given", found["ends_given"]) if "ends_given" in found else None,
            tuple(_as_condition(each, variables) for each in terminal),
            _optional(found, "final_values"),
            columns,
            variables,
            {
                name: {**_by_action(f"features.{name}", given)}
                if isinstance(given, Mapping)
                else {None: _expression(f"features.{name}", given)}
                for name, given in features.items()
            },
            _by_action("available", found["available"]) if found.get("available") else {},
            not removed,
        )
        model._check_kind(found)
        model._check_names()
        return model

    @property
    def is_one_shot(self) -> bool:
        """Whether nothing that follows a choice bears on it."""
        return self.discount == 0 or (self.horizon == 1 and self.final_values is None)

    @property
    def is_long(self) -> bool:
        """Whether the table has a row for each option on offer."""
        return bool(self.columns.get("chosen"))

    @cached_property
    def moves_vary(self) -> bool:
        """Whether the transitions, or the actions on offer, vary with the step."""
        return self.uses_step(*(each for _, each in self.of_moves()), *self.available.values())

    @cached_property
    def beside_terminal(self) -> set[str]:
        """If there are terminal states, the variables that have no say in which they are."""
        deciding = {self.meaning(name) for each in self.terminal for name in each.names}
        return {each.name for each in self.variables if self.terminal} - deciding

    def meaning(self, name: str) -> str:
        """Return a name's state variable; or action, step or "written step"; or else the name."""
        declared = [variable.name for variable in self.variables]
        aliases = {self.columns.get("action"): "action", self.columns.get("step"): "written step"}
        known = aliases | {"action": "action", "step": "step"} | {each: each for each in declared}
        alike = (
            meant for each, meant in known.items() if each and name_key(each) == name_key(name)
        )
        return known.get(name) or next(alike, name)

    def uses_step(self, *expressions: Expression | None) -> bool:
        """Return whether any of these depends on the time."""
        used = {self.meaning(name) for each in expressions if each for name in each.names}
        return bool(used & {*TIMES})

    def of_choices(self) -> Iterator[tuple[str, Expression]]:
        """Yield the expressions of the features and of availability, each with its key."""
        for name, by_action in self.features.items():
            for action, expression in by_action.items():
                yield feature_key(name, action), expression
        yield from self.of_offers()

    def of_offers(self) -> Iterator[tuple[str, Expression]]:
        """Yield the conditions of availability, each with its key."""
        yield from ((f"available.{action}", each) for action, each in self.available.items())

    def of_moves(self) -> Iterator[tuple[str, Expression]]:
        """Yield the expressions that say what follows a choice, each with its key."""
        for variable in self.variables:
            parts = {"given": variable.given, "reset": [variable.reset], "next": [variable.next]}
            for key, expressions in parts.items():
                yield from ((f"{variable.key}.{key}", each) for each in expressions if each)
        yield from (("ends_given", each) for each in self.ends_given or ())

    def of_states(self) -> Iterator[tuple[str, Expression]]:
        """Yield the expressions that describe a state alone, each with its key."""
        yield from (("terminal", each) for each in self.terminal)
        yield from [("final_values", self.final_values)] if self.final_values else []

    def _check_kind(self, found: Mapping[str, Any]) -> None:
        if self.horizon and self.horizon > _LONGEST_HORIZON:
            raise InputError(
                f"horizon is {self.horizon:,}; give at most {_LONGEST_HORIZON:,}. If there is no "
                "end in sight, leave it out and give a discount."
            )
        if not (self.variables or self.is_one_shot):
            raise InputError(
                f"discount is {self.discount:g}, but the model has no [states]. Give a section "
                "[states.COLUMN] for each state variable; or for one-shot choices, discount = 0."
            )
        if self.is_long and self.variables:
            raise InputError(
                f"columns.chosen is {self.columns['chosen']!r}, but a model with [states] takes a "
                "row for each decision. Remove one or the other."
            )
        needs = {
            "columns.state": (not self.columns.get("state") or self.is_long, "columns.chosen"),
            "ends_given": (
                self.ends_given is None or self.episodes == "ended",
                'episodes = "ended"',
            ),
            "terminal": (not self.terminal or self.variables, "[states]"),
            "final_values": (
                not self.final_values or (self.horizon and self.variables),
                "a horizon",
            ),
        }
        for key, (is_met, need) in needs.items():
            if not is_met:
                value = found.get(key, self.columns.get("state"))
                raise InputError(
                    f"{key} is {value!r}, which needs {need}. Add that, or remove this."
                )
        for variable in self.variables:
            if name_key(variable.name) in ("action", "step"):
                raise InputError(f"{variable.key}: that name is taken. Give the variable another.")

    def _check_names(self) -> None:
        """With states, a choice and its consequences depend on nothing else."""
        declared = [variable.name for variable in self.variables]
        for key, expression in [*self.of_choices(), *self.of_moves(), *self.of_states()] * bool(
            declared
        ):
            of_state = key in ("terminal", "final_values")
            known = declared + ["action"] * (not of_state)
            known += [*TIMES] * (not of_state)
            for name in expression.names:
                if self.meaning(name) not in known:
                    raise InputError(
                        f"{key} is {expression.text!r}, but {name} is no state variable."
                        f"{suggestion(name, known[: len(declared) + 2])} Here you may use "
                        f"{listing(known[: len(declared) + 2], 12)}. To use a column, give it a "
                        'section under [states], with moves = "fixed" if it never changes.'
                    )
            if self.uses_step(expression) and self.horizon is None:
                raise InputError(f"{key} is {expression.text!r}. To use the step, give a horizon.")


def feature_key(name: str, action: str | None) -> str:
    """Return the key of a feature's expression."""
    return f"features.{name}" if action is None else f"features.{name}.{action}"


def contents_of(model: FilePath | Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of a model's keys, from a TOML file or a dictionary."""
    if isinstance(model, Mapping):
        return {k: contents_of(v) if isinstance(v, Mapping) else v for k, v in model.items()}
    try:
        return tomllib.loads(Path(model).read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot open the model {model}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{model} is not TOML in UTF-8: {error}. Text and expressions go in quotes, as "
            'cost = "-price".'
        ) from error
    except TypeError as error:
        raise InputError(f"model is {model!r}; give a path or a dictionary.") from error


def _table(key: str, value: Any, keys: str = "") -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{key} is {value!r}; give a section, [{key}], with its keys below.")
    found, known = {str(k): v for k, v in value.items() if v is not None}, keys.split()
    for name in (name for name in found if known and name not in known):
        above = " It belongs above the first section." * (name in _SETTINGS.split())
        raise InputError(
            f"{f'{key}.{name}'.lstrip('.')} is {found[name]!r}, but there is no such key."
            f"{above or suggestion(name, known)} The keys here are {listing(known, 12)}."
        )
    return found


def _is_number(value: Any) -> bool:
    largest: Any = sys.float_info.max  # A whole number may be larger, and yet finite.
    return isinstance(value, numbers.Real) and bool(abs(value) <= largest)


def _expression(key: str, value: Any) -> Expression:
    if not (isinstance(value, str | np.bool_) or _is_number(value)):
        raise InputError(f"{key} is {value!r}; give an expression in quotes, or a number.")
    with at_key(key):
        return parse(value.strip() if isinstance(value, str) else label_key(float(value)))


def _optional(section: Mapping[str, Any], key: str, prefix: str = "") -> Expression | None:
    return _expression(prefix + key, section[key]) if key in section else None


def _expressions(key: str, value: Any) -> tuple[Expression, ...]:
    return tuple(
        _expression(key, each) for each in (value if isinstance(value, list | tuple) else [value])
    )


def _as_condition(terminal: Expression, variables: Sequence[Variable]) -> Expression:
    """Where there is one variable, a state's label will do for a condition."""
    if terminal.kind not in ("name", "constant") or terminal.value in [v.name for v in variables]:
        return terminal
    if len(variables) > 1:
        raise InputError(f"terminal is {terminal.text!r}; give a condition, as \"x == 'over'\".")
    label = label_key(terminal.value).replace("'", "''")
    return parse(f"{quoted(variables[0].name)} == '{label}'") if variables else terminal


def _by_action(key: str, section: Any) -> dict[Any, Expression]:
    if not (found := _table(key, section)):
        raise InputError(f'{key} is empty. Give an expression for each action, as 1 = "cost_1".')
    return {
        label_key(action): _expression(f"{key}.{action}", each) for action, each in found.items()
    }
