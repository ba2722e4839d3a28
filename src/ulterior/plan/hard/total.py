"""Total reward until the episode ends, with no discount.

Nothing contracts here, and Bellman's equation has many solutions wherever a policy can roam for
free. So each such set of states is merged into one, which may stop with reward 0, and policy
iteration goes only through policies that surely end.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from ulterior.core.arrays import EPSILON
from ulterior.core.errors import UnboundedError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.labels import Labels
from ulterior.plan.hard.components import NONE, Components, Quotient, end_components
from ulterior.plan.hard.discounted import Answer
from ulterior.plan.hard.gauss_seidel import spread_from_goal
from ulterior.plan.hard.improvement import (
    NOISE,
    EndlessGainError,
    Evaluator,
    Step,
    improving_policies,
)
from ulterior.plan.hard.problem import Problem
from ulterior.plan.reachability import heading_for_end

_REMEDY = "Give a discount below 1 or a horizon, or ask for the long-run average."
_WIDEST_SLACK = 16  # In roundings.
_LEVEL_WIDTH = 1000  # In roundings.
_LONGEST_EPISODE = 1e13  # Beyond this many steps, no digit of a value is left.


def solve_total(problem: Problem, states: Labels, tol: float) -> Answer:
    """Solve a problem with no discount and no horizon."""
    ending = EndingProblem.with_free_roaming(problem, states)
    steps = ending.improve(*ending.head_start())
    return ending.prove(steps, tol, "policy iteration with Gauss-Seidel")


class EndingProblem:
    """A merged problem in which every state can end, and the proof of an answer to it."""

    def __init__(self, quotient: Quotient, original: Problem, states: Labels) -> None:
        self.quotient, self.problem, self._states = quotient, quotient.problem, states
        # Merging adds up probabilities, so rounding follows the rows as they were.
        self._rounding = (int(np.diff(original.row_starts).max()) + 4) * EPSILON
        self._ending = self.problem.ending()
        self._may_merge_levels = True
        self.surely_ending = heading_for_end(self.problem, self._ending)
        if (stuck := self.surely_ending == NONE).any():
            raise UnboundedError(
                f"From {self._describe(stuck.argmax())} the episode can never end and the rewards "
                "never stop, so their total is infinite or undefined. Declare a terminal state "
                f"if one is missing. Otherwise: {_REMEDY.lower()}"
            )

    @classmethod
    def with_free_roaming(cls, problem: Problem, states: Labels) -> "EndingProblem":
        """Return `problem` in the form in which earning nothing for ever counts as ending."""
        free = end_components(problem, problem.rewards == 0)
        return cls(Quotient(problem, free, np.zeros(free.size)), problem, states)

    def head_start(self) -> tuple[Ints, Floats]:
        """Return a policy and values that are often optimal already."""
        chosen = self.surely_ending.copy()
        values = Evaluator(self.problem).values_of(chosen)
        spread_from_goal(self.problem, values, chosen, EPSILON * np.abs(values).max())
        return chosen, values

    def improve(self, chosen: Ints, guess: Floats | None = None) -> Iterator[Step]:
        """Yield the steps of policy iteration, from `chosen` mended wherever it never ends."""
        never = heading_for_end(self.problem.keeping(chosen), self._ending[chosen]) == NONE
        chosen = np.where(never, self.surely_ending, chosen)
        try:
            yield from improving_policies(self.problem, chosen, guess)
        except EndlessGainError as error:
            raise UnboundedError(
                "The total reward is infinite: a policy can return to "
                f"{self._describe(error.state)} for ever, and gain each time. {_REMEDY}"
            ) from None

    def prove(self, steps: Iterable[Step], tol: float, method: str) -> Answer:
        """Return the last of the `steps` in the original states, with its error bound."""
        [(count, last)] = deque(enumerate(steps, 1), maxlen=1)
        chosen, values = self.quotient.expand(last.chosen), last.values[self.quotient.block]
        return Answer(values, chosen, self.error_bound(last, tol), count, method)

    def error_bound(self, step: Step, tol: float) -> float:
        """Return how far the values can be from those of the policy, and from the optimal ones.

        V* − V is exactly the optimal value of the problem whose rewards are the advantages
        r + PV − V. Those are tiny, so it can be solved with every rounding error added on.
        """
        problem, values = self.problem, step.values
        advantages = problem.rewards + problem.matrix() @ values - values[problem.owners()]
        size = max(np.abs(values).max(), np.abs(problem.rewards[step.chosen]).max())
        if not (rounding := self._rounding * size):
            return 0.0
        alone = problem.keeping(step.chosen)
        alone = alone.earning(np.abs(advantages[step.chosen]) + rounding)
        below = _ceiling(alone, np.arange(problem.n_states), rounding)
        # A cycle of ties gains nothing, and must not be paid for its rounding on every turn.
        ties = end_components(problem, advantages > -NOISE * rounding)
        self._check_cycles(ties, values < -NOISE * rounding)
        gaps, chosen = problem.earning(advantages + rounding), step.chosen
        if ties.size:
            gaps = Quotient(gaps, ties, None).problem
            chosen = heading_for_end(gaps, gaps.ending())
        # Where `tol` has room for it, a wider slack spares a long search through mere noise.
        slack = rounding * float(np.clip(tol / below / 10, 1, _WIDEST_SLACK))
        above = max(_ceiling(gaps, chosen, slack), 0)
        if above == np.inf and self._may_merge_levels:
            above = self._excess_with_levels_merged(values, _LEVEL_WIDTH * rounding)
        return below + above

    def _excess_with_levels_merged(self, values: Floats, width: float) -> float:
        """Return how far the optimal values can exceed `values`, by another route.

        Where values are all but level, a policy can dawdle for so long that its rounding adds up
        to anything. Letting it jump freely within each level ends that, and can only add value.
        """
        found, level = np.unique(np.round(values / width), return_inverse=True)
        levels = Components(len(found), level, np.zeros(len(self._ending), np.bool_))
        merged = Quotient(self.problem, levels, None).problem
        try:
            relaxed = EndingProblem.with_free_roaming(merged, Labels(len(found)))
            relaxed._may_merge_levels = False
            answer = relaxed.prove(relaxed.improve(*relaxed.head_start()), width, "")
        except UnboundedError:
            return np.inf
        return float((answer.values[level] - values).max(initial=0)) + answer.error_bound

    def _check_cycles(self, ties: Components, losing: Bools) -> None:
        """Raise if rewards that cancel around a cycle can at times sum to more than ending does."""
        paying = self.problem.owners()[ties.inner & (self.problem.rewards > 0)]
        if (undefined := losing & np.isin(ties.of_state, ties.of_state[paying])).any():
            raise UnboundedError(
                f"From {self._describe(undefined.argmax())} it is better never to end, on a "
                f"cycle whose rewards cancel, so their total is undefined. {_REMEDY}"
            )

    def _describe(self, merged_state: int | np.intp) -> str:
        return f"state {self._states[(self.quotient.block == merged_state).argmax()]!r}"


def _ceiling(problem: Problem, chosen: Ints, slack: float) -> float:
    """Return a number that no policy's total reward exceeds, or infinity if none is found.

    If U solves the problem with `slack` added to each reward, to within `slack`, then TU ≤ U.
    """
    padded = problem.earning(problem.rewards + slack)
    try:
        for step in improving_policies(padded, chosen):
            if step.values.max() > _LONGEST_EPISODE * slack:
                break
            if step.residual <= slack:
                return float(step.values.max())
    except EndlessGainError:
        pass
    return np.inf
