"""Counterfactuals on a network: a demand, loaded before and after a change."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np

from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.estimate.outcomes import Counterfactual, Outcome, named
from ulterior.routes.model import RouteModel
from ulterior.routes.results import Demand, Flows


def counterfactual(fitted: RouteModel, changed: RouteModel, demand: Demand) -> Counterfactual:
    """Return the traffic under both models. Values are averaged over the pairs that both serve."""
    before, after = (quiet_flows(model, demand).pairs for model in (fitted, changed))
    served = np.isfinite(before["expected_utility"] + after["expected_utility"])
    if not before["demand"][served].any():
        raise InputError("After this change, no route serves any of the demand.")
    unserved = float(before["demand"][~served].sum())
    lost = (
        f"No route serves a demand of {unserved:,.10g}. It makes no flow, and is not in the value."
    )

    def at(model: RouteModel, weights: Floats) -> RouteModel:
        return replace(model, weights=np.append(weights, model.weights[len(weights) :]))

    def outcome(model: RouteModel, weights: Floats) -> Outcome:
        flows = quiet_flows(at(model, weights), demand)
        value = np.average(flows.pairs["expected_utility"][served], 0, before["demand"][served])
        totals = named("total", flows.features, np.array(list(flows.features.values())))
        places = {"flow": flows.links["flow"]}
        return Outcome({"value": float(value)} | totals, places, (lost,) * bool(unserved))

    return Counterfactual(
        before=partial(outcome, fitted),
        after=partial(outcome, changed),
        over="demand",
        parameters=fitted.weights,
        places={"link_id": fitted.network.links.values},
        behaviour=lambda weights: {"model": at(changed, weights)},
    )


def quiet_flows(model: RouteModel, demand: Demand) -> Flows:
    """Return the flows, with no warning of demand that is not served."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return model.flows(demand)
