"""Fits the reward behind observed trips: MaxEnt IRL, or the recursive logit model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ulterior.core.arrays import spread_order
from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.progress import report
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.optimiser import MAX_ITERATIONS
from ulterior.routes.features import Offsets, RouteFeatures
from ulterior.routes.fitting import RouteFit, Specification
from ulterior.routes.network import Place
from ulterior.routes.shards import StoredTrips
from ulterior.routes.sighted.fits import SightedSpecification
from ulterior.routes.sightings import Sightings
from ulterior.routes.traces.fits import TraceSpecification
from ulterior.routes.traces.traces import Traces
from ulterior.routes.travellers import Travellers
from ulterior.routes.trips import Ends, TripRecords, Trips

_PENALTIES_TO_TRY = 64 * 0.25 ** np.arange(7)
_ONE_HELD_OUT_IN = 5


def fit(
    trips: Trips | StoredTrips | Sightings | Traces,
    features: str | Sequence[str],
    *,
    origin: Place | None = None,
    destination: Place | None = None,
    first_arrival: bool = False,
    link_size_at: Mapping[str, float] | None = None,
    nest: str | Sequence[str] = (),
    offsets: Offsets | None = None,
    penalty: float | Literal["auto"] = 1.0,
    sensors: str | None = None,
    noise: float | None = None,
    max_gap: float | None = None,
    fixed: Mapping[str, float] | None = None,
    l2: float = 0.0,
    errors: ErrorKind | None = None,
    cluster: str | None = None,
    max_iterations: int = MAX_ITERATIONS,
    checkpoint: FilePath | None = None,
    ray: RayAddress = None,
) -> RouteFit:
    """Return the weights under which `trips` are most likely.

    A route's probability, given its ends, is proportional to exp(weights · its features). Every
    route on the trips' network counts, with loops, and the sum over them is exact.

    Args:
        trips: From `io.read_trips`; or from `io.open_trips`, for each worker to read its own.
            Or `Sightings`, which have holes, or GPS `Traces`: every route that could have given
            those is then summed over too.
        features: Attributes of links or turns; `constant`, `u_turn`, `left_turn`, `right_turn`;
            "name=category"; or products of these, as "length*surface". They may use the trips'
            own columns, as "length*income"; those of their ends, as `destination_zone_id`; a table
            by destination; and `link_size`, which allows for routes that overlap.
        origin, destination: "link" or "node"; see `Ends`. By default, what the trips were given as.
        first_arrival: Whether a trip must end the first time that it reaches its destination.
        link_size_at: The weights whose flows are the link sizes. By default, the fit without it.
        nest: Attributes x of links, such as `exits`, for the nested recursive logit: the choice
            on a link has the scale exp(ω · x). The weights ω are called "exits [nest]".
        offsets: Also fit a reward for each "link" or each "turn", less ½ `penalty` × its square.
        penalty: "auto" takes the one that best predicts a fifth of the trips from the others.
        sensors: For sightings, the attribute that gives each link's kind of sensor, or 0 for none.
            By default, the links that saw any trip are one kind, and the rest another.
        noise, max_gap: For traces, as in `match`.
        l2: A like penalty on the named features' weights.
        fixed, errors, checkpoint: As for `maxent_irl`.
        cluster: The column of the trips by which robust errors are clustered, if not by trip.
        ray: The address of a Ray cluster, whose machines then share the trips.
    """
    given_as: Place = "link" if isinstance(trips, Traces) else trips.given_as
    ends = Ends(origin or given_as, destination or given_as, first_arrival)
    chosen: Any = {"nest": nest, "link_size_at": link_size_at}
    chosen["travellers"] = Travellers.of_trips(trips, ends)
    recipe = RouteFeatures.of(trips.network, features, offsets, **chosen)
    if (noise, max_gap) != (None, None) and not isinstance(trips, Traces):
        raise InputError("noise and max_gap are for traces: add --gps (read_traces in Python).")
    if sensors is not None and not isinstance(trips, Sightings):
        raise InputError("sensors are for trips with holes: add --gaps (gaps=True in Python).")
    specification = Specification(
        recipe,
        ends,
        penalty=1.0 if penalty == "auto" else penalty,
        fixed={} if fixed is None else dict(fixed.items()),
        l2=l2,
        errors=errors,
        cluster=cluster,
        max_iterations=max_iterations,
    )
    data: Any = trips
    if isinstance(trips, Sightings):
        specification = SightedSpecification(**vars(specification), sensors=sensors)
    elif isinstance(trips, Traces):
        specification = TraceSpecification(**vars(specification), noise=noise, max_gap=max_gap)
        data = specification.prepared(trips)
    if penalty == "auto" and offsets is not None:
        best = _with_best_penalty(specification.from_simpler(data, ray)[0], data, ray)
        return best.specification.fit(data, best.model.weights, checkpoint=checkpoint, ray=ray)
    return specification.fit(data, checkpoint=checkpoint, ray=ray)


def _with_best_penalty(specification: Specification, trips: Any, ray: RayAddress) -> RouteFit:
    """Lower the penalty until held-out trips are predicted worse; return the best fit so far."""
    if not isinstance(trips, TripRecords):
        raise InputError("Choose the penalty on a sample that read_trips can hold, and give it.")
    rest, held_out = _split_off(trips, specification.cluster)
    # Expansion factors multiply the likelihood, and tell no more than the trips do.
    scale = trips.weights[trips.weights > 0].mean() if trips.sampled else 1.0
    best, best_score = None, -np.inf
    for penalty in (scale * _PENALTIES_TO_TRY).tolist():
        report("Choosing the penalty", f"trying {penalty:g}")
        guess = None if best is None else best.model.weights
        tried = replace(specification, penalty=penalty).fit(rest, guess, ray=ray)
        score = float(held_out.weights @ tried.log_probabilities_of(held_out))
        if best is not None and not score > best_score:
            break
        best, best_score = tried, score
    assert best is not None
    return best


def _split_off(trips: TripRecords, cluster: str | None) -> tuple[Any, Any]:
    """Return the trips without a fifth of their independent units, and those units.

    A row that counts several trips is shared out. Held out whole, its route would be unseen.
    """
    if cluster is None and not trips.sampled:
        order, held = spread_order(len(trips), seed=0), np.zeros(len(trips))
        held[order] = np.diff(np.cumsum(trips.weights[order]) // _ONE_HELD_OUT_IN, prepend=0)
        held = np.minimum(held, trips.weights)
    else:
        units = np.arange(len(trips)) if cluster is None else trips.groups(cluster).codes
        order = spread_order(int(units.max()) + 1, seed=0)
        held = trips.weights * np.isin(units, order[: len(order) // _ONE_HELD_OUT_IN])
    if not held.any():
        raise InputError(
            f"Choosing a penalty needs {_ONE_HELD_OUT_IN} or more independent units (by "
            f"{cluster or 'trip'}); give one."
        )
    rest, held_out = (trips.weighted(w).select(w > 0) for w in (trips.weights - held, held))
    return rest, held_out
