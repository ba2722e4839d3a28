"""Chooses how to sum the routes of some journeys: by elimination, interpolation or iteration."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ulterior.routes.engine.journeys import Journeys
from ulterior.routes.features import FeatureMatrices, RouteFeatures
from ulterior.routes.travel import Travel
from ulterior.routes.travellers import Travellers
from ulterior.routes.trips import Ends
from ulterior.routes.varied.interpolation import InterpolatedTravel
from ulterior.routes.varied.segments import Segments
from ulterior.routes.varied.travel import IteratedTravel, SegmentedTravel

_SOLVES_FOR_AN_ELIMINATION, _SOLVES_FOR_AN_INTERPOLATION = 16, 200


def travel_of(
    features: RouteFeatures,
    ends: Ends,
    travellers: Travellers,
    closed: Sequence[int] = (),
    matrices: FeatureMatrices | None = None,
    *,
    iterate: bool = False,
) -> Travel:
    """Return the travellers' journeys, as the quickest `Travel` that serves the features."""
    network = travellers.network
    journeys = Journeys(network, matrices or features.matrices(network), ends, *travellers.ends)
    base = np.where(np.isin(journeys.arc_links, closed), -np.inf, 0) if len(closed) else 0.0
    if not (features.varies or iterate):
        return Travel(journeys, journeys.design, base)
    sizes = None
    if features.reference is not None:
        reference = travel_of(features.reference, ends, travellers, closed, iterate=True)
        assert isinstance(reference, IteratedTravel)
        sizes = partial(reference.link_sizes, np.array(features.reference_weights))
    segments = Segments(features, journeys, travellers, sizes)
    iterated = IteratedTravel(journeys, segments, base, features)
    if features.n_nests or iterate:
        return iterated
    if max(iterated.n_solves, 256) >= _SOLVES_FOR_AN_ELIMINATION * (segments.of.max() + 1):
        return SegmentedTravel(journeys, segments, base, segments.of)
    batch_of, numbers = segments.but_for_one_number()
    if iterated.n_solves >= _SOLVES_FOR_AN_INTERPOLATION * (batch_of.max() + 1):
        return InterpolatedTravel(iterated, batch_of, numbers)
    return iterated
