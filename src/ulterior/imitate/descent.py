"""L-BFGS for a network's parameters, which stops once a watched loss no longer gains."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ulterior.core import progress
from ulterior.core.errors import ConvergenceWarning
from ulterior.core.threads import one_blas_thread
from ulterior.core.types import Floats

MOST_STEPS = 5000


class Patience:
    """Says when to stop, and keeps the last parameters that were about the best.

    Args:
        gain: A fall of the loss that is worth going on for.
        slack: How far above its least the loss of the kept parameters may be.
        watch: The loss to watch, given the parameters. By default the one that is minimised.
    """

    def __init__(
        self, gain: float, slack: float = 0.0, watch: Callable[[Floats], float] | None = None
    ) -> None:
        self._gain, self._slack, self._watch = gain, slack, watch
        self._least = self._mark = math.inf
        self._steps = self._marked_at = 0
        self.kept: Floats | None = None

    def runs_out(self, parameters: Floats, objective: float) -> bool:
        loss = self._watch(parameters) if self._watch else objective
        self._least, self._steps = min(self._least, loss), self._steps + 1
        if loss <= self._least + self._slack:
            self.kept = parameters.copy()
        if loss < self._mark - self._gain:
            self._mark, self._marked_at = loss, self._steps
        return self._steps - self._marked_at > 10 + self._marked_at // 10


class Descent(NamedTuple):
    parameters: Floats
    steps: int
    converged: bool


def descend(
    task: str,
    objective: Callable[[Floats], tuple[float, Floats]],
    start: Floats,
    patience: Patience | None,
    most_steps: int = MOST_STEPS,
) -> Descent:
    """Minimise `objective`, which gives a loss and its gradient; fully, without `patience`."""
    from scipy.optimize import minimize

    def after_step(intermediate_result: Any) -> None:
        progress.report(task, f"loss {intermediate_result.fun:.5f}")
        if patience and patience.runs_out(intermediate_result.x, intermediate_result.fun):
            raise StopIteration

    if patience:
        patience.runs_out(start, math.inf)
    options = {"maxiter": most_steps, "maxfun": math.inf, "gtol": 1e-7, "ftol": 1e-11}
    with one_blas_thread():
        found = minimize(
            objective, start, jac=True, method="L-BFGS-B", callback=after_step, options=options
        )
    if not (converged := found.nit < most_steps):
        message = f"{task}: the loss was still falling after {most_steps:,} steps."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    kept = found.x if patience is None or patience.kept is None else patience.kept
    return Descent(kept, found.nit, converged)
