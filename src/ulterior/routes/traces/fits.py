"""A fit of route choice to GPS traces, and the specification that makes one."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from ulterior.core.cluster.parts import RayAddress
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.files import FilePath
from ulterior.core.progress import report
from ulterior.core.types import Floats, Ints
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.estimation import quietly
from ulterior.estimate.inference import ErrorKind
from ulterior.estimate.objective import Curvature, Objective, Point
from ulterior.routes.fitting import RouteFit, Specification
from ulterior.routes.sighted.fits import SightedFit, SightedSpecification
from ulterior.routes.sighted.likelihood import Observer, SightedLikelihood
from ulterior.routes.traces.fixes import Fixes, Receivers
from ulterior.routes.traces.matching import match
from ulterior.routes.traces.spacing import Sharp, to_simulate, traces_like
from ulterior.routes.traces.traces import Traces
from ulterior.routes.trips import Trips

_STEPS = 3  # Newton's, in a fit to simulated traces.
_TRIAL = 0.3  # The size of the first simulation, beside the second.
_DAMPING = 0.75  # The bias grows with the weights, so at the biased ones it is too large.
_AT_THE_EDGE = (
    "The weights are not corrected for the spacing of the fixes, as that would make the sum over "
    "routes diverge: some loop is nearly free. Add the feature 'constant'."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TraceFit(SightedFit):
    """Weights fitted to GPS traces. Its `trips` are the matcher's routes, and were not fitted."""

    specification: "TraceSpecification"

    @property
    def traces(self) -> Fixes:
        """The fixes that were used, with a trace for each of `trips`."""
        fixes: Fixes = self.seen
        return fixes

    def refit(self, trips: Any = None, **changes: Any) -> RouteFit:
        if trips is None and {"noise", "max_gap"} & {*changes}:
            raise InputError("The fit kept only the fixes that it used. Give the traces again.")
        return super().refit(trips, **changes)

    def detection(self) -> dict[str, float]:
        raise InputError("Only a fit to sightings has sensors. This one has traces.")

    def how_seen(self) -> tuple[dict[str, str], dict[str, Any]]:
        n_fixes, noise = len(self.traces.points), self.traces.noise
        source = "estimated" if self.specification.noise is None else "as given"
        facts = {
            "Each trip": "from its first fix to its last",
            "Fixes": f"{n_fixes:,} used, with every route between them summed over",
            "Noise": f"{noise:.3g} m, {source}",
        }
        more = {"n_fixes": n_fixes, "noise": noise, "left_out": self.traces.left_out}
        if self.bias is not None:
            most = np.bincount((paces := self.traces.paces).of_trace).argmax()
            facts["Spacing"] = (
                f"{1 / paces.rates[most]:,.0f} m ± {paces.unevenness[most]:.0%}"
                f"{' in most traces' * (len(paces.rates) > 1)}, for which the weights are corrected"
            )
            more["bias"] = dict(zip(self.names, self.bias.tolist(), strict=True))
        return facts, more

    def caveats(self) -> list[str]:
        return [*super().caveats(), *self.traces.notes]


@dataclass(frozen=True)
class TraceSpecification(SightedSpecification):
    """Everything that defines a fit but its traces; see `routes.fit` for the fields."""

    noise: float | None = field(default=None, kw_only=True)
    max_gap: float | None = field(default=None, kw_only=True)

    kind_of_fit: ClassVar[type[SightedFit]] = TraceFit

    def prepared(self, data: Any, fit: SightedFit | None = None) -> Fixes:
        """The matcher finds the noise, the outliers, and where to split. Its routes are no data."""
        if not isinstance(data, Traces):
            raise InputError("Give Traces, as were fitted; read_like reads them.")
        network = fit.network if fit else data.network
        noise = fit.seen.noise if fit and self.noise is None else self.noise
        if isinstance(data, Fixes) and data.network is network:
            return data
        return Fixes.matched(match(data, network, noise=noise, max_gap=self.max_gap))

    def observer(self, seen: Any, fitted: Any) -> Observer:
        return Receivers(seen)

    def routes(self, seen: Any, likelihood: SightedLikelihood, weights: Floats) -> Trips:
        return self._matched(seen)

    def first_guess(self, seen: Any) -> Floats | None:
        """Return the fit to the matched routes, which is biased but near, and far quicker."""
        if self.features.offsets:
            return None
        with quietly():
            rough = self.plain("none").fit(self._matched(seen))
        return None if rough.unbounded or not rough.converged else rough.weights

    def fit(
        self,
        trips: Any,
        guess: Floats | None = None,
        *,
        checkpoint: FilePath | None = None,
        ray: RayAddress = None,
    ) -> RouteFit:
        fit, likelihood, information = self.maximised(trips, guess, checkpoint, ray)
        if not (information and fit.converged) or fit.is_fixed.all():
            return fit
        conditioning = fit.conditioning()
        design = likelihood.conditioned(conditioning).design
        sharp = Sharp.of(information[0].matrix, design, ~fit.is_fixed, conditioning)
        if not sharp.axes.size:
            return fit
        shares = likelihood.shares(fit.weights, by_option=False)[1].ends
        ends = np.array([likelihood.journeys.origins, likelihood.journeys.destinations])
        del likelihood  # To make room for another.
        rehearsal = _Rehearsal(TraceFit.checked(fit), ends, np.cumsum(shares), information[0])
        try:
            # The bias is that at the true weights, so a small trial first finds roughly those.
            near = fit.weights - _DAMPING * sharp.bias(*rehearsal.run(fit.weights, _TRIAL))
            bias = sharp.bias(*(found := rehearsal.run(near, 1.0)))
            fit.with_parameters(fit.weights - bias).model.log_probabilities(fit.trips)
        except UnboundedError:
            return replace(fit, notes=(_AT_THE_EDGE,))
        if fit.covariance is not None:
            root = np.hstack([fit.error_axes(), sharp.noise(*found)])
            fit = replace(fit, covariance=root @ root.T, covariance_root=root)
        return replace(fit.with_parameters(fit.weights - bias), bias=bias)

    def plain(self, errors: ErrorKind) -> Specification:
        """Return the same model, for whole routes."""
        return Specification(self.features, self.ends, fixed=self.fixed, l2=self.l2, errors=errors)

    @staticmethod
    def _matched(fixes: Fixes) -> Trips:
        routes = fixes.routes.weighted(fixes.weights, fixes.weight_kind)
        return replace(routes, columns=fixes.columns, reading=fixes.reading | {"gps": True})


@dataclass(frozen=True)
class _Rehearsal:
    """Simulates traces like a fit's, and fits them; see `spacing`.

    Attributes:
        ends, reached: The traces' possible first and last links, and their cumulative probability.
        information: The fit's own, which saves finding that of the simulated traces.
    """

    fit: TraceFit
    ends: Ints
    reached: Floats
    information: Curvature
    generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def run(self, weights: Floats, size: float) -> tuple[Estimate, Estimate]:
        """Return the estimates from some simulated fixes, and from the routes that gave them."""
        report("Simulating traces, to correct for their spacing")
        fit, fixes, generator = self.fit, self.fit.traces, self.generator
        chosen = to_simulate(fixes, size)
        luck = generator.uniform(1e-6, 1 - 1e-6, len(chosen))
        ends = fit.network.links.values[self.ends[:, np.searchsorted(self.reached, chosen + luck)]]
        routes = replace(fit.model, weights=weights).sample(*ends, seed=generator)
        paces = fixes.paces._replace(of_trace=fixes.paces.of_trace[chosen])
        traces = traces_like(routes, np.diff(fixes.start)[chosen], paces, fixes.noise, generator)
        with quietly():
            whole = fit.specification.plain("hessian").fit(routes, weights)
            found = match(traces, noise=fixes.noise, max_gap=np.inf)
            return self._fitted(Fixes.matched(found)), whole

    def _fitted(self, fixes: Fixes) -> Estimate:
        fit, conditioning = self.fit, self.fit.conditioning()
        whole = SightedLikelihood.seen(fixes, Receivers(fixes), fit.model.features)
        share = len(fixes) / fit.seen.weights.sum()
        curvature = Curvature(*(share * part for part in self.information))
        objective = _Steered(whole.conditioned(conditioning), curvature)
        start = np.append(conditioning.inward(fit.weights), fit.observer_parameters)
        brief = replace(fit.specification, errors="hessian", cluster=None, max_iterations=_STEPS)
        return conditioning.restored(brief.jointly(objective, start, whole.observer.penalties)[0])


@dataclass(frozen=True)
class _Steered:
    """An objective whose curvature is taken to be the same everywhere."""

    objective: Objective
    curvature: Curvature

    def at(self, weights: Floats) -> Point | None:
        point = self.objective.at(weights)
        known: dict[str, Any] = dict.fromkeys(["curvature", "information"], lambda: self.curvature)
        return point and point._replace(**known, curvature_cost=_STEPS + 1)
