"""Map matching: the most likely route behind each GPS trace, and how sure that is."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.arrays import offsets_of, segment_of
from ulterior.core.checks import check_positive
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns, Exportable, largest_rows
from ulterior.core.text import counted, listing
from ulterior.core.types import ArrayColumns, Bools, Floats, Ints
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network
from ulterior.routes.projection import Plane, metric_lines
from ulterior.routes.traces.candidates import points_along
from ulterior.routes.traces.cleaning import cut_at_gaps, default_gap
from ulterior.routes.traces.costs import roads_of
from ulterior.routes.traces.decoding import Placed
from ulterior.routes.traces.lattice import NONE
from ulterior.routes.traces.matcher import FIRST_NOISE, MOST_NOISE, Matcher, Stretches
from ulterior.routes.traces.traces import Traces, counted_fixes
from ulterior.routes.trips import Trips

STATUSES = "used", "merged", "outlier", "off the map", "alone"
USED, MERGED, OUTLIER, OFF_THE_MAP, ALONE = range(len(STATUSES))

_TRIPS_SHOWN, _SUSPECT_NOISE = 10, 50.0
_STILL = (
    "No trace has two fixes that are apart, so there is no route to find. Check the column of trip "
    "ids, and the times."
)
_LEFT_OUT = {
    "outlier": "as outliers",
    "off the map": "off the map",
    "alone": "with no movement to make a route of",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Match(Exportable):
    """The routes behind some traces. Its table is one of trips, which `read_trips` reads.

    Attributes:
        trips: A route for each trace, or for each piece of one that was split: 7#1, 7#2. Their
            columns include trace_id, and confidence: the share of the route's length that is
            expected to have been travelled.
        probabilities: For each of `trips.links`, the probability that it was travelled.
        noise: The standard deviation of a fix's error in metres, east and north alike.
        statuses: For each fix, its position in `STATUSES`; see `fixes`.
        steps, along: For each fix, its position in `trips.links` or −1, and the metres along that.
        max_gap, n_gaps: The seconds without a fix at which traces were split, and how often.
        n_breaks: How often they were split because no route on the map would do.
    """

    traces: Traces
    trips: Trips
    probabilities: Floats
    noise: float
    is_estimated: bool
    statuses: Ints
    steps: Ints
    along: Floats
    max_gap: float | None
    n_gaps: int
    n_breaks: int

    @property
    def left_out(self) -> dict[str, int]:
        """How many fixes are on no route, by reason."""
        counts = np.bincount(self.statuses, minlength=len(STATUSES)).tolist()
        own = {name: count for name, count in zip(STATUSES, counts, strict=True) if count}
        return self.traces.left_out | {name: own[name] for name in _LEFT_OUT if name in own}

    @property
    def unmatched(self) -> NDArray[Any]:
        """The ids of the traces that have no route."""
        has_route = np.logical_or.reduceat(self.statuses == USED, self.traces.start[:-1])
        return np.compress(~has_route, self.traces.ids)

    @cached_property
    def cleaned(self) -> Traces:
        """The fixes that decided each of `trips`, as a trace with its id, weight and columns."""
        used, trips = np.flatnonzero(self.statuses == USED), self.trips
        return replace(
            self.traces,
            **{name: getattr(trips, name) for name in ("ids", "weights", "columns", "n_dropped")},
            **self.traces.with_fixes(np.searchsorted(self.steps[used], trips.start), used),
            left_out=self.left_out,
        )

    def fixes(self) -> ArrayColumns:
        """Return a row for each fix, with where it was placed.

        The columns are trace_id, time, lon, lat and status; then trip_id, step, link_id, along_m,
        matched_lon, matched_lat and distance_m, which are blank for a fix that is on no route. The
        status is "used"; "merged" for a fix too near a used one to add anything; "outlier"; "off
        the map"; or "alone" for one with no other to make a route with.
        """
        traces, trips, is_placed = self.traces, self.trips, self.steps != NONE
        trip, links = segment_of(trips.start)[self.steps], trips.links[self.steps]
        points = points_along(metric_lines(trips.network)[0], links, self.along)
        own = {"trace_id": traces.ids[segment_of(traces.start)]}
        own |= {} if traces.times is None else {"time": traces.times}
        own |= traces.coordinates(traces.points) | {"status": np.array(STATUSES)[self.statuses]}
        labels = {
            "trip_id": trips.ids[trip],
            "step": self.steps - trips.start[trip],
            "link_id": trips.network.links.values[links],
        }
        own |= {name: np.where(is_placed, of.astype(str), "") for name, of in labels.items()}
        with np.errstate(invalid="ignore"):
            matched = {f"matched_{axis}": of for axis, of in traces.coordinates(points).items()}
        distances = np.hypot(*(points - traces.points).T)
        return own | {"along_m": self.along} | matched | {"distance_m": distances}

    def title(self) -> str:
        return "Routes matched to GPS traces"

    def table(self) -> ArrayColumns:
        """Return a row for each step: trip_id, step, link_id, probability, and trips' columns."""
        steps = list(self.trips.table().items())
        return dict(steps[:3]) | {"probability": self.probabilities.round(4)} | dict(steps[3:])

    def excerpt(self) -> tuple[Columns, str]:
        trips, confidence = self.trips, self.trips.columns["confidence"]
        rows = {"trip_id": trips.ids, "links": np.diff(trips.start), "confidence": confidence}
        remark = f"(the {_TRIPS_SHOWN} least sure of {len(trips):,})" * (len(trips) > _TRIPS_SHOWN)
        return largest_rows(rows, -confidence, _TRIPS_SHOWN), remark

    def finding(self) -> str:
        traces = counted(len(self.traces) - len(self.unmatched), "trace")
        return (
            f"Matching found {counted(len(self.trips), 'route')} for {traces}. On average, "
            f"{self.trips.columns['confidence'].mean():.1%} of a route is expected to be right."
        )

    def facts(self) -> dict[str, str]:
        n_used, n_merged = (np.count_nonzero(self.statuses == kind) for kind in (USED, MERGED))
        merged = f", and {n_merged:,} merged with those" * bool(n_merged)
        return {
            "Fixes": f"{len(self.statuses):,}; {n_used:,} used{merged}",
            "Noise": f"{self.noise:.3g} m, {'estimated' if self.is_estimated else 'as given'}",
        }

    def caveats(self) -> list[str]:
        said = []
        if counts := self.left_out:
            parts = [f"{n:,} {_LEFT_OUT.get(why, why)}" for why, n in counts.items()]
            said.append(f"Left out {counted_fixes(sum(counts.values()))}: {listing(parts, 9)}.")
        if self.n_gaps:
            gaps = f"{counted(self.n_gaps, 'gap')} of over {self.max_gap:,.6g} s"
            said.append(f"Traces were split at {gaps}; --max-gap (max_gap=) changes that.")
        if self.n_breaks:
            places = counted(self.n_breaks, "place")
            said.append(f"Traces were split in {places} where no route on the map would do.")
        if len(lost := self.unmatched):
            names = listing(map(repr, lost.tolist()))
            said.append(f"No route was found for {counted(len(lost), 'trace')}: {names}.")
        if self.is_estimated and self.noise > _SUSPECT_NOISE:
            said.append(
                "The fixes lie far from the roads for GPS. Check that they and the map are in the "
                "same coordinate system, and that the map has the roads that were travelled."
            )
        return said

    def as_json(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("noise", "n_gaps", "n_breaks", "left_out")}
        return {
            "n_traces": len(self.traces),
            "n_fixes": len(self.statuses),
            "n_trips": len(self.trips),
            "confidence": float(self.trips.columns["confidence"].mean()),
            **counts,
            "unmatched": self.unmatched,
            "caveats": self.caveats(),
        }


def match(
    traces: Traces,
    network: Network | None = None,
    *,
    noise: float | None = None,
    model: Any = None,
    max_gap: float | None = None,
) -> Match:
    """Return the most likely route of each trace; `viterbi` states the model.

    A trace is split at a long gap, and where it leaves the map. Outliers are passed over.

    Args:
        network: By default, the one that the traces were read with.
        noise: The standard deviation of a fix's error in metres, east and north alike. By default
            it is estimated.
        model: A `RouteFit` or `RouteModel`, to say which routes are likely between fixes. By
            default, short ones with few turns are.
        max_gap: Split a trace where it has no fix for more seconds than this. By default, five
            minutes, or five of the usual intervals if that is longer.
    """
    if not isinstance(traces, Traces):
        raise InputError("Give the traces as Traces, from ul.io.read_traces or Traces.of.")
    if not isinstance(model := getattr(model, "model", model), RouteModel | None):
        raise InputError(f"model is a {type(model).__name__}; give a fit of routes.")
    if noise is not None and not 0.1 <= (noise := check_positive("noise", noise)) <= MOST_NOISE:
        raise InputError(f"noise is {noise:g}; give metres, from 0.1 to {MOST_NOISE:g}.")
    if max_gap is None:
        max_gap = default_gap(traces)
    elif max_gap != np.inf:
        max_gap = check_positive("max_gap", max_gap)
    traces = traces if network is None else _moved(traces, network)
    lines = metric_lines(traces.network, "Matching traces")[0]
    fixes = Stretches(cut_at_gaps(traces, max_gap), traces.times, traces.points)
    matcher = Matcher.of(lines, roads_of(traces.network, lines, model), noise or FIRST_NOISE)
    if noise is None and (matcher := matcher.with_fitted_noise(fixes)).noise == MOST_NOISE:
        raise InputError(f"{_astray(traces)} If they really are so rough, give --noise (noise=).")
    placed, statuses = _place(matcher.with_fitted_ends(fixes), fixes)
    if not len(placed.links):
        raise InputError(_STILL if (statuses == ALONE).mean() > 0.5 else _astray(traces))
    used = np.flatnonzero(statuses == USED)
    firsts = used[np.searchsorted(placed.steps[used], _start(placed)[:-1])]
    stretch, trace = (np.searchsorted(of.start, firsts, "right") - 1 for of in (fixes, traces))
    return Match(
        traces=traces,
        trips=_as_trips(traces, trace, placed, matcher.roads.lengths),
        probabilities=placed.chances,
        noise=matcher.noise,
        is_estimated=noise is None,
        statuses=statuses,
        steps=placed.steps,
        along=placed.along,
        max_gap=None if max_gap == np.inf else max_gap,
        n_gaps=len(fixes.start) - len(traces.start),
        n_breaks=int(np.count_nonzero(np.diff(stretch) == 0)),
    )


def _moved(traces: Traces, network: Network) -> Traces:
    """Return the traces on another network's plane."""
    ours, theirs = Plane.of(traces.network), Plane.of(network, "Matching traces")
    is_same = ours.middle == theirs.middle
    points = traces.points if is_same else theirs.from_degrees(ours.to_degrees(traces.points))
    return replace(traces, network=network, points=points)


def _place(matcher: Matcher, fixes: Stretches) -> tuple[Placed, Ints]:
    """Return the routes with every fix's place on them, and its status."""
    thinned, kept, runs = fixes.thinned(matcher.noise)
    placed, of_runs = _without_lone_fixes(matcher.place(thinned))
    statuses = np.where(of_runs == USED, np.int8(MERGED), of_runs).repeat(np.diff(runs))
    statuses[kept] = of_runs
    return matcher.place_runs(fixes.points, kept, runs, placed), statuses


def _start(placed: Placed) -> Ints:
    return np.append(np.flatnonzero(placed.is_first), len(placed.links))


def _without_lone_fixes(placed: Placed) -> tuple[Placed, Ints]:
    """Return the routes that have two fixes or more, and each fix's status."""
    route, is_placed = segment_of(_start(placed)) + 1, placed.steps != NONE
    own = np.append(route, 0)[placed.steps]
    # Routes are numbered in order, so these are the routes of the placed fixes on either side.
    before = np.maximum.accumulate(own)
    after = np.minimum.accumulate(np.where(is_placed, own, len(route) + 1)[::-1])[::-1]
    is_long: Bools = np.bincount(own) > 1
    statuses = np.where(before == after, OUTLIER, OFF_THE_MAP).astype(np.int8)
    statuses[is_placed] = np.where(is_long[own[is_placed]], USED, ALONE)
    if is_long[1:].all():
        return placed, statuses
    stays, is_used = is_long[route], statuses == USED
    steps = np.where(is_used, np.append(np.cumsum(stays), 0)[placed.steps] - 1, NONE)
    links, is_first, chances = placed.links[stays], placed.is_first[stays], placed.chances[stays]
    along = np.where(is_used, placed.along, np.nan)
    return Placed(links, is_first, chances, steps, along, placed.squares), statuses


def _astray(traces: Traces) -> str:
    places = [traces.points[0], metric_lines(traces.network)[0].points.mean(axis=0)]
    first, middle = np.column_stack(list(traces.coordinates(np.array(places)).values())).round(3)
    return (
        f"The traces do not run along the network. The first fix is at {tuple(first.tolist())} "
        f"and the network is around {tuple(middle.tolist())}. Check the order of the coordinates, "
        "their system, and that the map has their roads."
    )


def _as_trips(traces: Traces, trace: Ints, placed: Placed, lengths: Floats) -> Trips:
    """Return the routes, of which the nth comes from `trace[n]`."""
    start, metres = _start(placed), lengths[placed.links]
    right, whole = (np.add.reduceat(each, start[:-1]) for each in (metres * placed.chances, metres))
    columns = {name: traces.column(name)[trace] for name in traces.columns}
    return Trips(
        network=traces.network,
        ids=_piece_ids(traces.ids, trace),
        start=start,
        links=placed.links,
        weights=traces.weights[trace],
        weight_kind=traces.weight_kind,
        columns=columns | {"trace_id": traces.ids[trace], "confidence": (right / whole).round(4)},
        n_dropped=traces.n_dropped + len(traces) - int(np.count_nonzero(np.bincount(trace))),
    )


def _piece_ids(ids: NDArray[Any], trace: Ints) -> NDArray[Any]:
    """Return each piece's id: its trace's, with #1, #2 and so on if that has several."""
    counts = np.bincount(trace)
    if counts.max() == 1:
        return ids[trace]
    texts, mark = ids.astype(str), "#"
    while (np.char.find(texts, mark) >= 0).any():
        mark += "#"
    numbers = (np.arange(len(trace)) - offsets_of(counts)[trace] + 1).astype(str)
    return np.char.add(texts[trace], np.where(counts[trace] > 1, np.char.add(mark, numbers), ""))
