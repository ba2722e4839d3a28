"""A model with given weights, as a fit in which every weight is held: so it answers what-ifs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulterior.core.errors import InputError
from ulterior.routes.fitting import RouteFit, Specification
from ulterior.routes.model import RouteModel
from ulterior.routes.network import Network
from ulterior.routes.results import Demand
from ulterior.routes.traffic.efficient import Routes, fault_with_efficient
from ulterior.routes.trips import Ends, Trips


def given_model(
    network: Network,
    weights: Mapping[str, float],
    routes: Routes | None = None,
    demand: Demand | None = None,
    ends: Ends | None = None,
) -> RouteModel:
    """Return the model with these weights: by default over efficient routes, where it can be."""
    if demand is not None:
        ends = Ends(*demand.places)
    model = RouteModel.of(network, weights, ends, columns=demand.columns if demand else None)
    return model.with_routes(
        routes or ("all" if fault_with_efficient(model.features) else "efficient")
    )


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GivenWeights(RouteFit):
    """It has no trips, and its weights have no errors."""

    why_not = "its weights were given, and it has no trips"

    @property
    def trips(self) -> Trips:
        if self.kept_trips is not None:  # Those that it is being scored on.
            return self.kept_trips
        raise InputError(
            "Given weights come with no trips. Give a table of demand (--demand for a what-if, or "
            "demand= in Python)."
        )

    @property
    def needed_columns(self) -> tuple[str, ...]:
        features = self.model.features
        own = (name for name in features.variables if not features.is_paired(self.network, name))
        return tuple(name for name in own if not name.startswith(("origin_", "destination_")))

    def unseen_direction(self) -> None:
        return None

    def caveats(self) -> list[str]:
        return []


def as_fit(given: Any) -> Any:
    """Return a `RouteModel` as a fit, and anything else as it is."""
    if not isinstance(model := given, RouteModel):
        return given
    names = model.features.names
    weights, none = model.weights[: len(names)], np.zeros(len(names), np.bool_)
    return GivenWeights(
        names=names,
        weights=weights,
        is_fixed=~none,
        is_unidentified=none,
        is_unbounded=none,
        l2=0 * weights,
        errors="none",
        objective=np.nan,
        log_likelihood=np.nan,
        trace=np.zeros(1),
        converged=True,
        iterations=0,
        n_observations=0,
        n_trips=0,
        n_dropped=0,
        reading={},
        model=model,
        specification=Specification(model.features, model.ends),
        kept_trips=None,
    )
