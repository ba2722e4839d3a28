"""Turns the labels, demands and columns that a prediction is given into arrays, one for a pair."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ulterior.core.arrays import as_floats, sums_by
from ulterior.core.errors import InputError
from ulterior.core.frames import is_frame, is_pandas, plain_array, same_rows
from ulterior.core.types import Floats, Ints
from ulterior.model.checking.alignment import by_label, is_labelled
from ulterior.model.labels import label_array
from ulterior.routes.network import PAIR_KEYS, Network, paired, rearranged
from ulterior.routes.travellers import named_columns
from ulterior.routes.trips import Ends


def listed(labels: Any) -> Any:
    """Return one label, or several, as an array."""
    if is_frame(labels):
        raise InputError("Give one column of labels, not a frame. read_demand reads a whole table.")
    single = isinstance(labels, str) or not isinstance(labels, Iterable)
    return label_array([labels] if single else labels)


def places_of(network: Network, ends: Ends, origins: Any, destinations: Any) -> tuple[Ints, Ints]:
    """Return the indices of the pairs' ends. A single label serves every pair."""
    origins, destinations = same_rows({"origins": origins, "destinations": destinations})
    starts = network.indices(ends.origin, listed(origins))
    goals = network.indices(ends.destination, listed(destinations))
    n_pairs = max(len(starts), len(goals))
    if not n_pairs or {len(starts), len(goals)} - {1, n_pairs}:
        raise InputError(f"There are {len(starts):,} origins and {len(goals):,} destinations.")
    starts, goals = (each if len(each) > 1 else each.repeat(n_pairs) for each in (starts, goals))
    return starts, goals


def demands_of(
    network: Network, ends: Ends, origins: Any, destinations: Any, demands: Any
) -> tuple[Ints, Ints, Floats]:
    """Return `places_of`, and each pair's demand."""
    labels = {"origins": origins, "destinations": destinations}
    if is_pandas(demands) and any(map(is_pandas, labels.values())):
        origins, destinations, demands = same_rows(labels | {"demands": demands})
        demands = plain_array(demands)
    places = places_of(network, ends, origins, destinations)
    if is_labelled(demands):
        demands = _by_pair(network, ends, demands, places)
    return *places, _amounts("demands", demands, len(places[0]))


def columns_by_pair(origins: Any, destinations: Any, columns: Any) -> dict[str, Any]:
    """Return the travellers' columns by name. Pandas ones are matched with the ends by index."""
    given = named_columns(columns)
    own = {f"the column {name}": values for name, values in given.items()}
    matched = same_rows({"origins": origins, "destinations": destinations} | own)
    return dict(zip(given, matched[2:], strict=True))


def candidates_of(
    network: Network, ends: Ends, destinations: Any, prior: ArrayLike, usual: Floats | None
) -> tuple[Ints, Floats]:
    """Return the possible destinations and their priors: by default, the `usual` counts."""
    counts, known = usual, network.labels(ends.destination)
    if is_pandas(destinations) and is_pandas(prior):
        prior = plain_array(same_rows({"destinations": destinations, "prior": prior})[1])
    if destinations is None and is_labelled(prior):
        prior = by_label("prior", prior, {"destination": known}, fill=0.0)
        counts = _amounts("prior", prior, len(known))
    elif destinations is None and np.ndim(prior):
        raise InputError("Give the destinations that the prior is for.")
    elif destinations is not None:
        named = network.indices(ends.destination, listed(destinations))
        prior = by_label("prior", prior, {"destination": known.values[named].tolist()})
        counts = sums_by(named, _amounts("prior", prior, len(named)))
    if counts is None or not counts.any():
        raise InputError("Give the possible destinations, with a prior that is not all zero.")
    return np.flatnonzero(counts), counts[counts > 0]


def _by_pair(network: Network, ends: Ends, demands: Any, places: tuple[Ints, Ints]) -> Any:
    """Return labelled demands in the pairs' order: by both ends, or by the one that varies."""
    kinds = ends.origin, ends.destination
    if (given := paired(demands, PAIR_KEYS)) is not None:
        starts, goals = map(network.indices, kinds, given[:2])
        n = np.int64(len(network.labels(kinds[1])))
        fault = "demands must have one value for each pair, and for no other."
        return rearranged(given.values, starts * n + goals, places[0] * n + places[1], fault)
    for side in 1, 0:
        if np.ptp(places[1 - side]) == 0:
            labels = network.labels(kinds[side]).values[places[side]]
            return by_label("demands", demands, {PAIR_KEYS[side]: labels.tolist()})
    return by_label("demands", demands, {"pair": range(len(places[0]))})


def _amounts(name: str, amounts: ArrayLike, count: int) -> Floats:
    values = as_floats(name, amounts)
    if values.shape not in [(), (count,)] or not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"{name} must be one number of 0 or more, or {count:,} of them.")
    return np.broadcast_to(values, count).copy()
