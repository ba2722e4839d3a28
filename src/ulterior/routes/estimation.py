"""Fits the reward behind observed trips: MaxEnt IRL, or the recursive logit model."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.optimiser import MAX_ITERATIONS
from ulterior.routes.features import Offsets, RouteFeatures
from ulterior.routes.fitting import RouteFit, Specification
from ulterior.routes.network import Place
from ulterior.routes.path_offsets import whole_trips
from ulterior.routes.shards import StoredTrips
from ulterior.routes.sighted.fits import SightedSpecification
from ulterior.routes.sightings import Sightings
from ulterior.routes.traces.fits import TraceSpecification
from ulterior.routes.traces.traces import Traces
from ulterior.routes.travellers import Travellers
from ulterior.routes.trips import Ends, Trips
from ulterior.routes.tuning import best_penalty, best_stretches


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
    penalty: float | Literal["auto"] | None = None,
    longest_stretch: int | None = None,
    fewest_trips: int | None = None,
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
            Or for each "path": a stretch that is often driven, with √(its links) times the penalty.
        penalty: "auto" takes the one that best predicts a fifth of the trips from the others. That
            is the default for path offsets; for the others, it is 1.
        longest_stretch, fewest_trips: For path offsets, the most links in a stretch; and how many
            trips must have driven one for each way on from it to have an offset. By default, they
            are chosen like the penalty.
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
    if (longest_stretch, fewest_trips) != (None, None) and offsets != "path":
        raise InputError(
            "longest_stretch and fewest_trips are for path offsets: add --offsets path "
            "(offsets= in Python)."
        )
    if offsets and {*recipe.names} - {*recipe.rewarded, *(() if fixed is None else fixed.keys())}:
        raise InputError(
            "Nests cannot be fitted with offsets: a smaller scale would magnify the offsets, and "
            "so escape their penalty. Fit the nests without offsets, and hold their weights: --fix "
            "(fixed= in Python)."
        )
    given_penalty = None if penalty == "auto" else penalty
    specification = Specification(
        recipe,
        ends,
        penalty=1.0 if given_penalty is None else given_penalty,
        fixed={} if fixed is None else dict(fixed.items()),
        l2=l2,
        errors=errors,
        cluster=cluster,
        max_iterations=max_iterations,
    )
    data: Any = trips
    guess = None
    if offsets == "path":
        choices = longest_stretch, fewest_trips, given_penalty
        specification, guess = best_stretches(specification, whole_trips(trips), *choices, ray)
    elif isinstance(trips, Sightings):
        specification = SightedSpecification(**vars(specification), sensors=sensors)
    elif isinstance(trips, Traces):
        specification = TraceSpecification(**vars(specification), noise=noise, max_gap=max_gap)
        data = specification.prepared(trips)
    if penalty == "auto" and offsets in ("link", "turn"):
        specification, guess = best_penalty(specification, data, ray)
    return specification.fit(data, guess, checkpoint=checkpoint, ray=ray)
