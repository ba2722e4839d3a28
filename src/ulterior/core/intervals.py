"""How far a confidence interval reaches."""

from statistics import NormalDist

from ulterior.core.checks import check_share


def critical_value(level: float, degrees_of_freedom: float | None = None) -> float:
    """Return the standard errors to each side: by Student's t, or with no freedom the normal."""
    below = (1 + check_share("level", level)) / 2
    if degrees_of_freedom is None:
        return NormalDist().inv_cdf(below)
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, below))
