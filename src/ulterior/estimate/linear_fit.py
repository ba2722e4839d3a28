"""A fit whose reward is a weighted sum of features: what its data leave open, and its table."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy import sparse

from ulterior.core.arrays import dense
from ulterior.core.errors import InputError
from ulterior.core.exports import Columns
from ulterior.core.progress import report
from ulterior.core.text import aligned, counted, fact_lines, listing, number, paragraphs
from ulterior.core.types import Bools, Floats, Ints
from ulterior.estimate.conditioning import AS_GIVEN, Conditioning, Design
from ulterior.estimate.estimates import Estimate
from ulterior.estimate.fit import Fit
from ulterior.estimate.inference import directions_of
from ulterior.estimate.objective import Curvature, Objective, finite_at
from ulterior.estimate.samples import Sample

NUDGE = 0.01
"""How far to go along an unseen direction, to learn whether an answer changes."""

_STEP_IN_REWARD = 1e-4
_MOST_PRODUCTS = 2000
_PRECISE, _ITERATED = 1e-4, 1e-3

_MOST_ROWS_SHOWN = 60
_WIDENING_WORTH_SAYING = 1.5
_FEW_UNITS = 30


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearFit(Estimate, Fit):
    """A `Fit` with named weights. Build one from an estimate as `Kind(**vars(estimate), ...)`."""

    opens_with_finding: ClassVar[bool] = False
    """Whether its summary does, since its table alone would not say what it found."""

    @property
    def n_classes(self) -> int:
        """How many latent classes it has."""
        return 1

    @property
    def n_variances(self) -> int:
        """How many of its weights are random."""
        return 0

    @property
    def unit_column(self) -> str | None:
        """What observations are independent by, if they are not all so."""
        return self.cluster

    @property
    def discount(self) -> float | None:
        """The model's discount, if it has one."""
        return None

    @property
    def horizon(self) -> int | None:
        """The model's horizon, if it has one."""
        return None

    def discounted(self, discount: float, **changes: Any) -> "LinearFit":
        """Fit again from scratch, with another discount."""
        raise self.refusal("change its discount")

    def with_parameters(self, parameters: Floats) -> Self:
        """Return it with other weights, and then any other nuisance, only to predict with."""
        weights, nuisance = np.split(parameters, [len(self.names)])
        return replace(self, weights=weights, nuisance=nuisance if len(nuisance) else None)

    def require_divisor(self, name: str) -> None:
        """Raise if a ratio to this weight of the `base` has no mean over the population."""

    def quotients(self, per: str) -> "Quotients":
        """Return what `ratios` divides: by default, every other weight by that of `per`."""
        others = np.delete(np.arange(len(self.names)), at := self.position(per))
        return Quotients.of(self, others, np.full(len(others), at))

    def log_probabilities(self, sample: Sample) -> Floats:
        """Return each observation's, in a sample from `sample_of`."""
        return sample.log_probabilities_of(self.weights, self.nuisance)

    def variable(self) -> Bools:
        """Return which weights may differ among groups or classes."""
        return ~self.is_fixed

    def design(self) -> Design:
        """Return the features, by whose sizes and likenesses rounding is judged."""
        return Design(np.eye(len(self.names)))

    def conditioning(self, usable: Bools | None = None) -> Conditioning:
        """Return what sets the features well apart. By default, any free one is `usable`."""
        return Conditioning.of(self.design(), self.is_free if usable is None else usable)

    def maximand(self, conditioning: Conditioning) -> Objective:
        """Return what was maximised, without its penalty, in the conditioned features."""
        return replace(self.sample_of(), conditioner=lambda: conditioning).objective()

    def unseen_direction(self) -> "Unseen | None":
        """Return a mix of all the moves that the data cannot see, if there are any.

        A penalty picks a point along these, but that makes it no finding.
        """
        known, free = None if self.l2.any() else self.flat_directions, ~self.is_fixed
        if known is not None and not known.size:
            return None
        conditioning = Conditioning.of(features := self.design(), free)
        sizes = largest_sizes(conditioning.features(*features))
        if known is not None:
            return Unseen.along(_mixed(conditioning.inward(known), sizes), sizes, conditioning)
        objective, at = self.maximand(conditioning), conditioning.inward(self.weights)
        matrix, noise = finite_at(objective, at).curvature()
        if matrix.ndim == 1:
            direction = _unseen_part(objective, at, sizes, free, matrix)
            return Unseen.along(direction, sizes, conditioning, _ITERATED)
        own = Curvature(matrix[np.ix_(free, free)], noise[free])
        flat = np.eye(len(at))[:, free] @ directions_of(own, own, 0 * at[free]).null
        return Unseen.along(_mixed(flat, sizes), sizes, conditioning)

    def loose(self) -> tuple[str, ...]:
        return super().loose() or self.undetermined

    def likelihood_fault(self) -> str | None:
        """Return why likelihood-ratio tests, AIC and BIC do not apply to this fit, if so."""
        if self.sampled:
            return "it has sampling weights"
        return "it has a penalty" if self.l2.any() else self.fault()

    @property
    def n_parameters(self) -> int:
        """How many weights were fitted, less any directions that change nothing."""
        n_flat = 0 if self.flat_directions is None else self.flat_directions.shape[1]
        return int(np.sum(~self.is_fixed)) - max(n_flat - len(self.unbounded), 0)

    @property
    def aic(self) -> float:
        """Akaike's criterion, where less is better; NaN unless the likelihood was maximised."""
        return self._criterion(2.0)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, where less is better; NaN unless the likelihood was maximised."""
        return self._criterion(math.log(self.n_observations))

    def _criterion(self, price: float) -> float:
        if self.likelihood_fault():
            return math.nan
        return price * self.n_parameters - 2 * self.log_likelihood

    def title(self) -> str:
        return "Fitted weights"

    def finding(self) -> str:
        doubt = ["The fit did not converge, so it shows nothing yet."] * (not self.converged)
        if not (has_error := ~np.isnan(self.std_errors)).any():
            pairs = zip(self.names, self.weights, strict=True)
            named = listing(f"{name} {number(weight, 3)}" for name, weight in pairs)
            return " ".join([*doubt, f"The weights, which have no intervals, are {named}."])
        (low, high), sizes = self.intervals().T, np.nan_to_num(np.abs(self.statistics))

        def those(chosen: Bools) -> str:
            order = np.flatnonzero(chosen)[np.argsort(-sizes[chosen], kind="stable")]
            figures = (f"{number(self.weights[at], 3)} ± {number(reach[at], 2)}" for at in order)
            return listing(map("{} ({})".format, np.array(self.names)[order], figures))

        reach, (up, down) = (high - low) / 2, self.leanings
        clauses = {up: low > 0, down: high < 0}
        clauses["The data do not show the sign of {}."] = has_error & (low <= 0) & (high >= 0)
        said = [words.format(those(mask)) for words, mask in clauses.items() if mask.any()]
        if loose := self.undetermined:
            said.append(f"The data cannot fix the weight of {listing(loose)}.")
        return " ".join([*doubt, *said, "Each ± spans a 95% interval."])

    @property
    def leanings(self) -> tuple[str, str]:
        """How a finding speaks of the features whose weights are above 0, and below."""
        return "The weight is positive for {}.", "The weight is negative for {}."

    def table(self) -> Columns:
        low, high = self.intervals().T
        columns = {"feature": self.names, "weight": self.weights, "std_error": self.std_errors}
        columns |= {"p_value": self.p_values, "low_95": low, "high_95": high}
        if (self.is_fixed | self.is_undetermined).any():
            return columns | {"status": [self.status(at) for at in range(len(self.names))]}
        return columns

    def shown_rows(self, table: Columns) -> Columns:
        return super().shown_rows({name: table[name] for name in table if name != "p_value"})

    def facts(self) -> dict[str, str]:
        return super().facts() | {"Standard errors": self._error_method()}

    def _error_method(self) -> str:
        if self.covariance is None:
            return "none"
        if self.errors == "robust":
            return f"robust, by {self.error_unit} ({self.n_error_units:,.0f} of them)"
        if self.nuisance is not None:
            return "sandwich, over the choices and the counted transitions"
        return "inverse Hessian" if self.errors == "hessian" else "outer product of the scores"

    def misfits(self) -> list[str]:
        """Return the caveats that doubt the model's form, which its refits therefore share."""
        return []

    def caveats(self) -> list[str]:
        said = []
        if not self.converged:
            said.append(
                "The fit did not converge, so these are not the best weights and their errors "
                "cannot be trusted. Allow more iterations, or add an L2 penalty."
            )
        if self.unidentified:
            said.append(self._on_unidentified())
        if self.unbounded:
            said.append(
                f"No finite weight is best for: {listing(self.unbounded, 10)}. The fit improves "
                "for ever as they grow, as happens when an option is always or never taken. The "
                "values shown are just large enough; any weight with an error is still right."
            )
        if self.l2.any():
            said.append(
                f"An L2 penalty of {self.l2.max():g} pulls weights toward zero, and alone decides "
                "any that the data leave open. Intervals do not allow for that bias."
            )
        said += self._caveats_on_errors()
        if self.sampled and self.errors in ("hessian", "outer-product"):
            said.append("These errors are not valid with sampling weights; robust ones are.")
        return [*said, *self.notes]

    def _on_unidentified(self) -> str:
        assert self.flat_directions is not None
        names, flat = self.unidentified, self.flat_directions[self.is_unidentified]
        cause = (
            "Other values fit exactly as well, as happens with a constant, a duplicate or a "
            "feature that no decision affects. Leave such a feature out, or hold it"
        )
        if len(names) > 1 and (np.ptp(flat, axis=0) <= 1e-3 * np.abs(flat).max()).all():
            cause = (
                "They fix only the differences between them: adding one number to all changes "
                "nothing. To measure the rest against one of them, hold it"
            )
        any_other = bool(np.isfinite(self.std_errors).any())
        others = " The other weights and their errors are still right." * any_other
        return (
            f"The data cannot fix the weights of: {listing(names, 10)}. {cause} (--fix "
            f"{names[0]}=0, or fixed= in Python).{others}"
        )

    def _caveats_on_errors(self) -> list[str]:
        if self.flat_directions is None and self.errors != "none":
            return [
                f"With {counted(len(self.names), 'weight')}, no standard errors were computed, and "
                "unidentified or unbounded weights were not looked for."
            ]
        if self.covariance is None and self.errors != "none":
            if self.n_error_units is None:
                return ["There are no standard errors: the Hessian here is not that of a maximum."]
            return [
                f"There are no standard errors: {self.errors} errors need more independent units "
                f"than weights, and there are {self.n_error_units:,.0f} (by {self.error_unit})."
            ]
        if (widening := self.widening_for_bias) > _WIDENING_WORTH_SAYING:
            return [
                "Many transitions rest on only a few steps, which leaves the weights too small. "
                f"The errors are up to {widening**0.5:.2g} times as wide, to allow for that. "
                "Fewer states, or more steps, would give a sharper answer."
            ]
        if (freedom := self.degrees_of_freedom) is not None and freedom < _FEW_UNITS - 1:
            return [
                f"Robust errors rest on only {freedom + 1:,.0f} units (by {self.error_unit}), "
                "and with so few they tend to be too small."
            ]
        return []

    def summary(self, level: float = 0.95) -> str:
        """Return the facts of the fit, the table of weights, and then any caveat."""
        parts = [paragraphs([self.finding()]) if self.opens_with_finding else ""]
        parts += [fact_lines(self.facts()), self._table(level), paragraphs(self.caveats())]
        return "\n\n".join(filter(None, [self.title(), *parts]))

    def status(self, index: int) -> str:
        """Return why a weight has no error ("fixed", "unbounded", "unidentified"), or ""."""
        kinds = {
            "fixed": self.is_fixed,
            "unbounded": self.is_unbounded,
            "unidentified": self.is_unidentified,
        }
        return next((kind for kind, mask in kinds.items() if mask[index]), "")

    def _table(self, level: float) -> str:
        letter = "z" if self.degrees_of_freedom is None else "t"
        header = ["feature", "weight", "std. error", letter, f"P>|{letter}|"]
        header += [f"[{(1 - level) / 2:.4g}", f"{(1 + level) / 2:.4g}]"]
        errors, statistics, p_values = self.std_errors, self.statistics, self.p_values
        intervals = self.intervals(level)
        rows = [
            [
                self.names[index],
                number(self.weights[index]),
                self.status(index) or number(errors[index], 5),
                "-" if math.isnan(statistics[index]) else f"{statistics[index]:.2f}",
                "<0.001" if p_values[index] < 0.001 else number(round(p_values[index], 3)),
                *(number(end, 5) for end in intervals[index]),
            ]
            for index in range(min(len(self.names), _MOST_ROWS_SHOWN))
        ]
        hidden = len(self.names) - len(rows)
        return aligned(header, rows) + f"\n... and {hidden:,} more" * (hidden > 0)

    def as_json(self) -> dict[str, Any]:
        """Return the findings as plain values, with None where there is no number."""

        def by_name(values: list[Any]) -> dict[str, Any]:
            return dict(zip(self.names, values, strict=True))

        def or_none(values: Floats) -> Any:
            return np.where(np.isnan(values), np.array(None), values).tolist()

        return {
            "weights": by_name(self.weights.tolist()),
            "std_errors": by_name(or_none(self.std_errors)),
            "intervals": by_name(or_none(self.intervals())),
            "log_likelihood": or_none(np.array(self.log_likelihood)),
            "aic": or_none(np.array(self.aic)),
            "bic": or_none(np.array(self.bic)),
            "n_observations": self.n_observations,
            "converged": self.converged,
            "iterations": self.iterations,
            "errors": self.errors,
            "unidentified": list(self.unidentified),
            "unbounded": list(self.unbounded),
            "fixed": self.fixed,
            "caveats": self.caveats(),
        }


class Quotients(NamedTuple):
    """Named numerators, with their `slopes` in the weights; and the place of each one's divisor.

    `least` is what no ratio can be below.
    """

    names: list[str]
    values: Floats
    slopes: Any
    divisors: Ints
    least: Floats | float = -np.inf

    @classmethod
    def of(cls, found: Estimate, places: Ints, divisors: Ints) -> Self:
        """Return those whose numerators are the weights at these `places`."""
        slopes = sparse.eye_array(len(found.names), format="csr")[places]
        return cls([found.names[at] for at in places], found.weights[places], slopes, divisors)


class Unseen(NamedTuple):
    """A move of the weights that changes a reward by about 1, and no fitted choice.

    Attributes:
        direction: For a route model with offsets, it goes on into those.
        moved: Which of the named weights it changes.
        precision: How much of it may be no more than rounding.
    """

    direction: Floats
    moved: Bools
    precision: float

    @classmethod
    def along(
        cls,
        direction: Floats | None,
        sizes: Floats,
        conditioning: Conditioning = AS_GIVEN,
        precision: float = _PRECISE,
    ) -> Self | None:
        """Return the move along a direction in conditioned features of these sizes, if any."""
        if direction is None:
            return None
        moved = abs(direction[: len(sizes)]) * sizes > precision
        named = conditioning.outward(moved.astype(np.float64)) != 0
        return cls(conditioning.outward(direction), named, precision) if moved.any() else None

    def refusal(self, found: Estimate) -> InputError:
        """Return the error for an answer that changes along it."""
        loose = found.undetermined or np.array(found.names)[self.moved]
        remedy = "Hold them at values that you can defend (--fix, or fixed= in Python)"
        if set(loose) - set(getattr(found, "base", found).names):  # No option holds a group's own.
            remedy = "Let fewer weights vary, or use fewer groups, classes or knots"
        return InputError(
            f"The answer depends on weights that the data did not fix: {listing(loose)}. {remedy}, "
            "and fit again."
        )


def largest_sizes(matrix: Any) -> Floats:
    """Return each feature's largest size, or else 1."""
    sizes = dense(abs(matrix).max(axis=0))
    return np.where(sizes > 0, sizes, 1)


def _mixed(columns: Floats, sizes: Floats) -> Floats | None:
    if not columns.shape[1]:
        return None
    scaled = columns / np.abs(sizes[:, None] * columns).max(axis=0)
    return np.asarray(scaled @ np.random.default_rng(0).uniform(0.5, 1, columns.shape[1]))


def _unseen_part(
    objective: Objective, at: Floats, sizes: Floats, free: Bools, diagonal: Floats
) -> Floats:
    """Return a random move less the part that changes the gradient, with no Hessian ever formed."""
    from scipy.sparse.linalg import LinearOperator, minres

    units = np.where(free & (diagonal > 0), diagonal, np.inf) ** -0.5
    move = free * np.random.default_rng(0).normal(size=len(at)) / sizes

    def bend(direction: Floats) -> Floats:
        report("Looking for weights that the data do not fix")
        step = _STEP_IN_REWARD / max(np.abs(direction * sizes).max(), 1e-300)
        ahead, behind = (finite_at(objective, at + side * direction) for side in (step, -step))
        return np.asarray(units * (behind.gradient - ahead.gradient) / (2 * step))

    hessian = LinearOperator((len(at),) * 2, lambda vector: bend(units * vector), dtype=float)
    seen = minres(hessian, bend(move), rtol=1e-11, maxiter=_MOST_PRODUCTS)[0]
    return np.asarray(move - units * seen)
