"""What a model must offer so that its weights can be fitted and their errors found."""

from typing import NamedTuple, Protocol

from ulterior.core.types import Floats


class Curvature(NamedTuple):
    """Minus a Hessian, or a stand-in for it.

    Attributes:
        matrix: Shape (d, d); or just a diagonal, (d,), where a matrix would be too large.
        noise: For each weight, how much of its diagonal entry could be rounding alone. A weight
            whose entry is no larger has no effect on the fit.
    """

    matrix: Floats
    noise: Floats


class Objective(Protocol):
    """A log-likelihood, or the like: a sum over observations, to be maximised over d weights.

    The optimiser asks for curvature only at the weights that it last evaluated, so an objective
    may keep that evaluation's work.
    """

    @property
    def curvature_cost(self) -> float:
        """Roughly how many calls of `evaluate` one call of `curvature` costs."""

    def evaluate(self, weights: Floats) -> tuple[float, Floats] | None:
        """Return the value and its gradient, or None where the model's sums diverge."""

    def curvature(self, weights: Floats) -> Curvature:
        """Return a cheap, never indefinite stand-in for minus the Hessian, to steer the search.

        It must be zero along any direction that cannot change the fit (the Fisher matrix is).
        """

    def information(self, weights: Floats) -> Curvature:
        """Return minus the exact Hessian. Never called if `curvature` gives only a diagonal."""
