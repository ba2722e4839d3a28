"""Adam (Kingma and Ba, 2015), on arrays of NumPy or of JAX."""

from dataclasses import dataclass
from typing import Any, Self

from ulterior.core.archive.file import Saveable


@dataclass(frozen=True, eq=False)
class Adam(Saveable):
    """Running means of the gradient and of its square (Kingma and Ba, 2015)."""

    mean: Any = 0.0
    square: Any = 0.0
    count: int = 0

    def following(self, gradient: Any) -> tuple[Any, Self]:
        """Return the step uphill for a learning rate of 1, and the new running means."""
        count = self.count + 1
        mean, square = 0.9 * self.mean + 0.1 * gradient, 0.999 * self.square + 0.001 * gradient**2
        change = mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)) ** 0.5 + 1e-8)
        return change, type(self)(mean, square, count)
