"""Elasticities: how shares, totals and flows respond to a small change in a weight or a column."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from ulterior.analyse.forecasts import (
    Forecast,
    Reweighting,
    Variant,
    largest_of_each,
    marked,
    worlds_of,
)
from ulterior.analyse.results import Analysis
from ulterior.analyse.scenarios import (
    meaning_of,
    row_labels,
    rows_of,
    wording_of,
)
from ulterior.core.checks import as_list
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, interval_columns, n_rows
from ulterior.core.text import listing, number
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats, Ints
from ulterior.estimate.fit import Fit
from ulterior.estimate.linear_fit import LinearFit
from ulterior.estimate.outcomes import Outcome, Over
from ulterior.estimate.samples import UnansweredError
from ulterior.model.expressions import quoted
from ulterior.model.labels import label_key
from ulterior.routes.given import as_fit
from ulterior.routes.model import RouteModel

MOST_CAUSES = 60

_SETTINGS = {"over", "steps", "start", "demand", "routes"}
_LOG_STEP = 1e-3
_FACTORS = np.exp([-_LOG_STEP, _LOG_STEP]).tolist()
_STEP_IN_ERRORS = 1e-2  # A difference of differences needs the longer step, to stay above rounding.
_NEGLIGIBLE = 1e-7  # Below this share of its column's largest, an amount may be all rounding.
_CAUSES_SHOWN = 6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elasticities(Analysis):
    """By how many percent each quantity moves when each cause, in the column `to`, rises by 1%.

    Attributes:
        places: The same for each state's occupancy, or each link's flow.
    """

    places: Analysis
    over: Over

    def of(self, quantity: str, to: str) -> Any:
        """Return one elasticity, such as of("share of bus", "fare"); or one for each step."""
        rows = np.intersect1d(rows_of(self["quantity"], quantity), rows_of(self["to"], to))
        return (
            self["elasticity"][rows] if self.over == "step" else float(self["elasticity"][rows[0]])
        )

    def excerpt(self) -> tuple[Columns, str]:
        """A column for each cause, with the reach of each interval."""
        *labels, _, figures, _, _, highs = self.columns
        causes = list(dict.fromkeys(self["to"].tolist()))
        rows = {header: self[header][self["to"] == causes[0]] for header in labels}
        for cause in causes[:_CAUSES_SHOWN]:
            own = zip(*(self[h][self["to"] == cause] for h in (figures, highs)), strict=True)
            rows[f"to {cause}"] = np.array(
                [number(at, 3) + f" ± {number(high - at, 2)}" * bool(high > at) for at, high in own]
            )
        shown = self.shown_rows(rows)
        count, total = n_rows(shown) * len(causes[:_CAUSES_SHOWN]), n_rows(self.columns)
        return shown, f"({count:,} of {total:,} elasticities)" * (count < total)

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"over": self.over, "places": self.places.table()}


@one_blas_thread()
def elasticities(
    fit: Fit | RouteModel,
    to: str | Sequence[str] = (),
    *,
    weights: str | Sequence[str] = (),
    by_action: bool = False,
    by_link: Sequence[Any] = (),
    show: str | Sequence[str] | None = None,
    level: float = 0.95,
    **setting: Any,
) -> Elasticities:
    """Return the point elasticities, d log quantity / d log cause, of shares, totals and flows.

    They are those of the whole population's sums, and not a mean of each decider's. With no causes
    named, they are to each weight that the data fix.

    Args:
        to: Columns of a model file, features, or attributes of links.
        weights: Weights, by name.
        by_action: Change each of `to` for one action at a time: the own and cross elasticities.
        by_link: Likewise, change each of `to` on each of these links in turn.
        setting: The `over`, `steps`, `start` or `demand` of `what_if`.
    """
    if others := {key for key, value in setting.items() if value is not None} - _SETTINGS:
        raise InputError(f"Elasticities are at the fitted values, so they take no {min(others)}.")
    forecast = Forecast.of(as_fit(fit), setting)
    like = forecast.outcome(forecast.worlds.before, forecast.parameters)
    labels = row_labels(like, forecast.worlds)
    rows = np.flatnonzero(np.asarray(labels["quantity"]) != "value")  # Its origin is arbitrary.
    rows = rows[rows_of(np.asarray(labels["quantity"])[rows], show)]
    scopes = _scopes(like, by_action, by_link)
    causes = dict(_causes(forecast, as_list(to), as_list(weights), scopes, setting))
    figures = _figures(forecast, like, causes, level)

    def table(labels: Mapping[str, Any], first: int, rows: Ints) -> dict[str, Any]:
        found = {key: np.tile(np.asarray(of)[rows], len(causes)) for key, of in labels.items()}
        found["to"] = np.repeat(list(causes), len(rows))
        return found | {key: of[:, first + rows].ravel() for key, of in figures.items()}

    own, places = table(labels, 0, rows), dict([*forecast.worlds.places.items()][-1:])
    return Elasticities(
        heading="Elasticities",
        statement=_largest(own, wording_of(forecast, like, setting.get("steps"))),
        about=meaning_of(forecast, setting.get("steps")),
        columns=own,
        notes=(*like.caveats, *forecast.caveats()),
        over=forecast.worlds.over,
        places=Analysis(
            heading=f"Elasticities of each {next(iter(like.places), 'place')}",
            statement="",
            columns=table(places, n_rows(labels), np.arange(n_rows(places))),
            ranked_by="elasticity",
        ),
    )


def _scopes(like: Outcome, by_action: bool, links: Sequence[Any]) -> dict[str, str]:
    """Return where a column is to change, in words and as a condition."""

    def condition(column: str, label: str) -> str:
        return '{} == "{}"'.format(column, label.replace('"', '""'))

    if not by_action:
        return {f" on {each}": condition("link_id", each) for each in map(label_key, links)}
    shares = [name for name in [*like.totals, *like.curves] if name.startswith("share of ")]
    if not shares or len(links):
        raise UnansweredError(
            "A trip's options are its routes, which are too many to list, and a decision's are no "
            "links. Name links for trips, and go by action for decisions."
        )
    actions = (name.removeprefix("share of ") for name in shares)
    return {f" of {each}": condition("action", each) for each in actions}


def _causes(
    forecast: Forecast,
    columns: list[str],
    weights: list[str],
    scopes: dict[str, str],
    setting: dict[str, Any],
) -> Iterator[tuple[str, list[Variant]]]:
    """Yield each cause's name, with the variants in which it is a little less and a little more."""
    fit = forecast.fit
    if scopes and not columns:
        raise InputError("Name the column, feature or attribute that is to change there.")
    if not (columns or weights):
        base = LinearFit.checked(fit).base
        weights = [name for name in base.names if name not in base.undetermined]
    if (count := len(weights) + len(columns) * (len(scopes) or 1)) > MOST_CAUSES:
        raise InputError(f"That makes {count:,} causes, and the most is {MOST_CAUSES}. Name fewer.")
    for name, (where, only) in product(columns, (scopes or {"": "1"}).items()):
        changes = ({name: f"{quoted(name)} * {factor!r} ** ({only})"} for factor in _FACTORS)
        worlds = (worlds_of(fit, setting | {"change": each}) for each in changes)
        yield name + where, [Variant(each.after) for each in worlds]
    for name in weights:
        scaled = (Reweighting.of(fit, scale={name: factor}) for factor in _FACTORS)
        yield f"weight of {name}", [Variant(forecast.worlds.before, each) for each in scaled]


def _figures(
    forecast: Forecast, like: Outcome, causes: dict[str, list[Variant]], level: float
) -> dict[str, Floats]:
    """Return the elasticities, errors and intervals: a row of the outcome's for each cause."""
    middle, sizes = like.numbers(), like.sizes()
    is_share = marked(sizes, "share of")
    largest = np.where(is_share, 1, largest_of_each(np.abs(middle), sizes))
    is_kept = (np.abs(middle) > _NEGLIGIBLE * largest) & ~marked(sizes, "value")

    def ends(at: Floats) -> Floats:
        pairs = causes.values()
        found = [[forecast.outcome(w, at, by).numbers() for w, by in pair] for pair in pairs]
        return np.swapaxes(found, 0, 1)

    def slopes(below: Floats, above: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return np.where(is_kept, np.log(above / below) / (2 * _LOG_STEP), np.nan)

    def numbers(at: Floats) -> Floats:
        return slopes(*ends(at))

    below, above = ends(forecast.parameters)
    bends = np.abs(above + below - 2 * middle) - 0.1 * np.abs(above - below)
    if (jumps := (is_share & (bends > 1e-4)).any(axis=1)).any():
        raise UnansweredError(
            f"The choices jump as {[*causes][jumps.argmax()]} leaves its present values, so they "
            "have no derivative there. Ask a what-if for a change of some size instead."
        )
    here = slopes(below, above)
    rounding = largest / np.where(is_kept, np.abs(middle), 1) + np.abs(here)
    forecast.require_fixed(forecast.loose(numbers, here, rounding))
    errors = forecast.errors(numbers, here, _STEP_IN_ERRORS).own
    is_still = np.abs(here) + np.nan_to_num(errors) < _NEGLIGIBLE
    here[is_still], errors[is_still] = 0, 0 * errors[is_still]
    reach = forecast.critical_value(level) * errors
    interval = interval_columns(here - reach, here + reach, level)
    return {"elasticity": here, "std_error": errors} | interval


def _largest(table: Columns, wording: Mapping[str, str]) -> str:
    sizes = np.nan_to_num(np.abs(table["elasticity"]))
    if (is_share := np.char.startswith(table["quantity"], "share of")).any():
        sizes = np.where(is_share, sizes, 0)
    if sizes[at := int(sizes.argmax())] < 1e-6:
        return f"Nothing responds to {listing(dict.fromkeys(table['to'].tolist()))}."
    size, along = table["elasticity"][at], [*table][1]
    when = f" at {along} {table[along][at]}" * (along != "to")
    name = wording.get(table["quantity"][at], table["quantity"][at])
    cause = "the " * (" " in table["to"][at]) + table["to"][at]
    return (
        f"A 1% rise in {cause} {'raises' if size > 0 else 'lowers'} the {name} by "
        f"{number(abs(size), 3)}%{when}. That is the strongest response."
    )
