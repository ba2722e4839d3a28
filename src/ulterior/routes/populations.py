"""Scores trips under a fit whose weights differ among travellers."""

from dataclasses import replace
from typing import Any

import numpy as np

from ulterior.estimate.outcomes import Newcomers
from ulterior.routes.results import Score
from ulterior.routes.sighted.fits import SightedFit


def score_of(fit: Any, data: Any, length: str | None = None) -> Score:
    """Return `RouteFit.score`, for a fit that may have groups, classes or random weights.

    A trip's probability is the population's. Its most likely route is that at the mean weights of
    those who could have made it: its group's own, or the mean over classes.
    """
    found: Score = (base := fit.base).score(data, length)
    if fit is base:
        return found
    trips = base.specification.prepared(data, base) if isinstance(base, SightedFit) else data
    who = Newcomers(trips.weights, lambda n: trips.groups(n) if n in trips.columns else None)
    means = np.zeros((len(trips), len(base.parameters)))
    for weights, share in fit.members_among(who, fit.parameters):
        means += np.outer(share, weights)
    table = found.trips | {"log_probability": fit.log_probabilities(fit.sample_of(trips))}
    kinds, kind_of = np.unique(means, axis=0, return_inverse=True)
    for kind, weights in enumerate(kinds):
        own = base.with_parameters(weights).score(trips.select(kind_of == kind), length)
        for name in "exact", "overlap":
            table[name][kind_of == kind] = own.trips[name]
    return replace(found, trips=table)
