"""A fit of route choice to GPS traces, and the specification that makes one."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ulterior.core.arrays import segment_of, sums_by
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
from ulterior.routes.traces.fixes import Fixes, Receivers, least_progress
from ulterior.routes.traces.matching import match
from ulterior.routes.traces.spacing import Paces, Sharp, to_simulate, traces_like
from ulterior.routes.traces.traces import Traces
from ulterior.routes.trips import Trips

_STEPS = 3  # Newton's, in a fit to simulated traces.
_TRIALS, _TRIAL = 3, 0.3  # Simulations that prepare for the last, and their size beside it.
_MANY_FIXES = 1_000_000  # With more, there is time for only one trial.
_DAMPING = 0.75  # The bias grows with the weights, so at the biased ones it is too large.
_DOUBT = 0.25  # The share of the correction that counts as error, since it rests on the fit too.
_MOST_CHANGE = 5.0  # In the log-probability of a trace's ends.
_AT_THE_EDGE = (
    "The correction for the spacing of the fixes is rough, as it nears weights at which the sum "
    "over routes diverges. The errors are wider for that."
)
_UNKNOWN = (
    "The bias from the spacing of the fixes could not be measured, so there are no standard "
    "errors: some loop is nearly free. Add the feature 'constant'."
)
_BY_THE_MODEL = (
    "What happened between the fixes is judged by this model. If it describes the travellers "
    "badly, the weights can differ from their whole routes' by far more than the errors. Set them "
    "beside a fit to the matched routes."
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
        return [*super().caveats(), *self.traces.notes, _BY_THE_MODEL]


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
        rehearsal = _Rehearsal.of(TraceFit.checked(fit), likelihood, information[0])
        del likelihood  # To make room for another.
        bias, noise = None, np.zeros((len(fit.names), 0))
        with suppress(UnboundedError):  # The latest bias then stands, with all of it in doubt.
            for _ in range(1 if len(fit.seen.points) > _MANY_FIXES else _TRIALS):
                trial = rehearsal.run(_TRIAL)
                bias = sharp.bias(trial.seen, trial.whole)
                rehearsal = rehearsal.improved(trial, bias)
            found = rehearsal.run(1.0)[:2]
            bias, noise = sharp.bias(*found), sharp.noise(*found)
        return _corrected(fit, bias, noise)

    def plain(self, errors: ErrorKind) -> Specification:
        """Return the same model, for whole routes."""
        return Specification(self.features, self.ends, fixed=self.fixed, l2=self.l2, errors=errors)

    @staticmethod
    def _matched(fixes: Fixes) -> Trips:
        routes = fixes.routes.weighted(fixes.weights, fixes.weight_kind)
        return replace(routes, columns=fixes.columns, reading=fixes.reading | {"gps": True})


def _corrected(fit: SightedFit, bias: Floats | None, noise: Floats) -> SightedFit:
    """Subtract as much of the bias as lets the sums converge, and count the rest as error."""
    if bias is None:
        return replace(fit, covariance=None, covariance_root=None, errors="none", notes=(_UNKNOWN,))
    for share in (1, 0.5, 0.25, 0):
        with suppress(UnboundedError):
            fit.with_parameters(fit.weights - share * bias).model.log_probabilities(fit.trips)
            break
    is_whole = share == 1 and bool(noise.size)
    if fit.covariance is not None:
        root = np.hstack([fit.error_axes(), noise, (_DOUBT if is_whole else 1) * bias[:, None]])
        fit = replace(fit, covariance=root @ root.T, covariance_root=root)
    fit = replace(fit.with_parameters(fit.weights - share * bias), bias=share * bias)
    return fit if is_whole else replace(fit, notes=(_AT_THE_EDGE,))


class _Outcome(NamedTuple):
    """The estimates from simulated fixes and from their routes, and what else the first showed."""

    seen: Estimate
    whole: Estimate
    power: float
    unevenness: float


@dataclass(frozen=True)
class _Rehearsal:
    """Simulates traces like a fit's, and fits them; see `spacing`.

    Attributes:
        information: The fit's own, which saves finding that of the simulated traces.
        ends, end_start: Each trace's possible first and last links.
        shares, values: The probability of each of those, and its log Z.
    """

    fit: TraceFit
    information: Curvature
    weights: Floats
    paces: Paces
    ends: Ints
    end_start: Ints
    shares: Floats
    values: Floats
    generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    @classmethod
    def of(cls, fit: TraceFit, likelihood: SightedLikelihood, information: Curvature) -> Self:
        journeys, shares = likelihood.journeys, likelihood.shares(fit.weights, False)[1].ends
        ends = np.array([journeys.origins, journeys.destinations]), likelihood.trellis.end_start
        values = journeys.values(likelihood.rewards(fit.weights))
        return cls(fit, information, fit.weights, fit.traces.paces, *ends, shares, values)

    def run(self, size: float) -> _Outcome:
        report("Simulating traces, to correct for their spacing")
        fit, noise, generator = self.fit, self.fit.traces.noise, self.generator
        chosen = to_simulate(fit.traces, size)
        luck = chosen + generator.uniform(1e-6, 1 - 1e-6, len(chosen))
        ends = self.ends[:, np.searchsorted(np.cumsum(self.shares), luck)]
        model = replace(fit.model, weights=self.weights)
        routes = model.sample(*fit.network.links.values[ends], seed=generator)
        paces = self.paces._replace(of_trace=self.paces.of_trace[chosen])
        n_fixes = np.diff(fit.traces.start)[chosen]
        traces = traces_like(routes, n_fixes, paces, noise, least_progress(noise), generator)
        with quietly():
            whole = fit.specification.plain("hessian").fit(routes, self.weights)
            fixes = Fixes.matched(match(traces, noise=noise, max_gap=np.inf))
            seen, parameters = self._fitted(fixes)
        return _Outcome(seen, whole, parameters[0], fixes.paces.usual_unevenness)

    def improved(self, trial: _Outcome, bias: Floats) -> Self:
        """Return it nearer to the truth, as the `trial` shows what a fit makes of the truth.

        The weights, the power and the unevenness that the real traces gave are all somewhat off.
        """
        trip = segment_of(self.end_start)
        values = self.values - sums_by(trip, self.shares * self.values)[trip]
        change = (self.fit.observer_parameters[0] - trial.power) * values
        shares = self.shares * np.exp(change.clip(-_MOST_CHANGE, _MOST_CHANGE))
        added = trial.unevenness**2 - self.fit.traces.paces.usual_unevenness**2
        unevenness = np.sqrt((self.paces.unevenness**2 - added).clip(0, 1))
        return replace(
            self,
            weights=self.weights + _DAMPING * (self.fit.weights - bias - self.weights),
            paces=self.paces._replace(unevenness=unevenness),
            shares=shares / sums_by(trip, shares)[trip],
        )

    def _fitted(self, fixes: Fixes) -> tuple[Estimate, Floats]:
        fit, conditioning = self.fit, self.fit.conditioning()
        whole = SightedLikelihood.seen(fixes, Receivers(fixes), fit.model.features)
        share = len(fixes) / fit.seen.weights.sum()
        curvature = Curvature(*(share * part for part in self.information))
        objective = _Steered(whole.conditioned(conditioning), curvature)
        start = np.append(conditioning.inward(fit.weights), fit.observer_parameters)
        brief = replace(fit.specification, errors="hessian", cluster=None, max_iterations=_STEPS)
        found, parameters = brief.jointly(objective, start, whole.observer.penalties)
        return conditioning.restored(found), parameters


@dataclass(frozen=True)
class _Steered:
    """An objective whose curvature is taken to be the same everywhere."""

    objective: Objective
    curvature: Curvature

    def at(self, weights: Floats) -> Point | None:
        point = self.objective.at(weights)
        known: dict[str, Any] = dict.fromkeys(["curvature", "information"], lambda: self.curvature)
        return point and point._replace(**known, curvature_cost=_STEPS + 1)
