"""A what-if at each of many values of a weight or a column: a curve, with its band."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulterior.analyse.forecasts import Forecast, Reweighting, Variant, worlds_of
from ulterior.analyse.scenarios import (
    Comparison,
    compared,
    leading_in,
    meaning_of,
    rows_of,
    wording_of,
)
from ulterior.core.arrays import as_floats
from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.core.text import number, suggestion
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Ints
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.outcomes import Counterfactual, Outcome
from ulterior.model.changes import as_texts, with_value
from ulterior.model.expressions import quoted
from ulterior.routes.given import as_fit
from ulterior.routes.model import RouteModel

MOST_VALUES = 1000

_AT_ONCE = 11  # Each value may need a model of its own, so only so many are held in memory.
_OF_WEIGHTS = ("weights", "scale", "shift")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep(Comparison):
    """A what-if at each of many values, which are in the column `along`."""


@one_blas_thread()
def sweep(
    fit: Fit | RouteModel,
    name: str,
    values: ArrayLike,
    *,
    per: str | None = None,
    show: str | Sequence[str] | None = None,
    level: float = 0.95,
    **changes: Any,
) -> Sweep:
    """Ask `what_if` at each of some values, for a curve with its band: a demand curve, say.

    Args:
        name: A weight, or else a column, which takes each value in turn. Or a name of your own,
            which stands for the value among the changes: `sweep(fit, "x", [0.5, 1, 2],
            scale={"price": "x"})`, or with `change="cost * x"`.
        show: The quantities to keep. One may be of a single place or step: "flow of 12",
            "share of 1 at step 5".
        per, changes: As for `what_if`.
    """
    values = as_floats("values", values)
    if values.ndim != 1 or not 2 <= len(values) <= MOST_VALUES or not np.isfinite(values).all():
        raise InputError(f"A sweep takes a list of 2 to {MOST_VALUES:,} finite numbers.")
    forecast, variant_at = _swept(Fit.checked(as_fit(fit)), name, values, changes, per)
    like = forecast.outcome(forecast.worlds.before, forecast.parameters)
    quantities, rows = _chosen(like, forecast.worlds, show)

    said, parts = dict.fromkeys(like.caveats), list[dict[str, Floats]]()
    for first in range(0, len(values), _AT_ONCE):
        variants = map(variant_at, values[first : first + _AT_ONCE].tolist())
        part, caveats = _compared_in(forecast, list(variants), quantities, rows, level)
        said, parts = said | dict.fromkeys(caveats), [*parts, part]
    columns = {header: np.hstack([part[header] for part in parts]).ravel() for header in parts[0]}
    along = f"value of {name}" if name in ("quantity", *columns) else name
    table = {"quantity": np.repeat(quantities, len(values)), along: np.tile(values, len(rows))}
    table |= columns
    leading = leading_in(table, show)
    curve = rows_of(table["quantity"], leading[0])
    has_level = not np.isnan(table["after"][curve]).all()
    start, *_, end = table["after" if has_level else "change"][curve]
    wording = wording_of(forecast, like, changes.get("steps"))
    return Sweep(
        heading=f"What if {name} varies?",
        statement=(
            f"As {name} goes from {number(values[0])} to {number(values[-1])}, the "
            f"{'change in ' * (not has_level)}{wording.get(leading[0], leading[0])} goes from "
            f"{number(start, 3)} to {number(end, 3)}."
        ),
        about=meaning_of(forecast, changes.get("steps")),
        columns=table,
        notes=tuple(said),
        over=forecast.worlds.over,
        along=along,
        leading=leading,
        wording=wording,
    )


def _compared_in(
    forecast: Forecast, variants: list[Variant], quantities: list[str], rows: Ints, level: float
) -> tuple[dict[str, Floats], list[str]]:
    """Return each column of a `Comparison`, shape (quantities, variants), and the caveats."""

    def outcomes(at: Floats) -> Iterator[Outcome]:
        worlds = [Variant(forecast.worlds.before), *variants]
        return (forecast.outcome(world, at, changed) for world, changed in worlds)

    def arranged(found: Iterable[Outcome]) -> Floats:
        before, *after = (each.numbers()[rows] for each in found)
        return np.array([np.repeat(before, len(after)), np.ravel(after, "F")])

    fitted = list(outcomes(forecast.parameters))
    sizes = [(each, len(variants)) for each in quantities]
    columns, caveats = compared(
        forecast, lambda at: arranged(outcomes(at)), arranged(fitted), sizes, level
    )
    shaped = {header: values.reshape(len(rows), -1) for header, values in columns.items()}
    return shaped, [*(said for each in fitted for said in each.caveats), *caveats]


def _swept(
    fit: Fit, name: str, values: Floats, changes: dict[str, Any], per: str | None
) -> tuple[Forecast, Callable[[float], Variant]]:
    """Return the forecast at the first value, and what gives the world and the weights at any."""
    of_weights = {
        key: dict(given.items()) for key in _OF_WEIGHTS if (given := changes.get(key)) is not None
    }
    others = {key: value for key, value in changes.items() if key not in _OF_WEIGHTS}
    texts = as_texts(others.get("change"))
    names = fit.base.names if isinstance(fit, LinearFit) else ()
    is_used = any(name == str(value) for each in of_weights.values() for value in each.values())
    if name in names and not is_used:
        of_weights["weights"], is_used = of_weights.get("weights", {}) | {name: name}, True
    in_columns = name not in names and any(with_value(text, name, 0) != text for text in texts)

    def reweighting(value: float) -> Reweighting:
        given = {
            key: {of: value if str(its) == name else its for of, its in each.items()}
            for key, each in of_weights.items()
        }
        return Reweighting.of(fit, **given)

    def other_changes(value: float) -> dict[str, Any]:
        if in_columns:
            return others | {"change": [with_value(text, name, value) for text in texts]}
        return others if is_used else others | {"change": [*texts, f"{quoted(name)} = {value!r}"]}

    try:
        forecast = Forecast.of(fit, other_changes(float(values[0])), per)
    except InputError as error:
        if is_used or in_columns or name not in str(error):
            raise
        hint = suggestion(name, names)
        raise InputError(f"{name!r} is no weight, and no change uses it.{hint} {error}") from error

    def variant_at(value: float) -> Variant:
        is_same = (is_used and not in_columns) or value == values[0]
        worlds = forecast.worlds if is_same else worlds_of(fit, other_changes(value))
        return Variant(worlds.after, reweighting(value))

    return forecast, variant_at


def _chosen(
    like: Outcome, worlds: Counterfactual, show: str | Sequence[str] | None
) -> tuple[list[str], Ints]:
    """Return the quantities to show, by default all but the places, and where their numbers are."""
    names = [*like.totals]
    for header, steps in worlds.steps.items():
        names += [f"{name} at {header} {step}" for name in like.curves for step in steps]
    if {*as_list(show)} - {*names}:
        labels = [*worlds.places.values()][-1] if worlds.places else ()
        names += [f"{kind} of {label}" for kind in like.places for label in labels]
    rows = rows_of(names, show)
    return [names[row] for row in rows], rows
