"""Planning with no discount: the total reward until the episode ends, and the long-run average.

**Total.** Nothing contracts, and Bellman's equation has many solutions wherever a policy can roam
for free. So each such set of states is merged into one, which may stop with reward 0. That leaves a
stochastic shortest path problem (Bertsekas and Tsitsiklis, 1991), and policy iteration goes only
through its proper policies: those that surely end.

**Average.** For any h, the best average lies between the lowest and highest entries of Th − h, and
the greedy policy earns at least the lowest (Odoni, 1969). Where all states share one average, a
good h is the solution for a discount near 1. Otherwise each end component is solved so, and what
remains is to choose the component to settle in, which is a problem of total reward.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from ulterior.core.arrays import EPSILON, grouped
from ulterior.core.errors import UnboundedError
from ulterior.core.types import Bools, Floats, Ints
from ulterior.model.labels import Labels
from ulterior.plan.hard.backups import Bellman
from ulterior.plan.hard.components import NONE, Components, Quotient, end_components
from ulterior.plan.hard.discounted import Answer, ModifiedPolicyIteration
from ulterior.plan.hard.gauss_seidel import spread_from_goal
from ulterior.plan.hard.improvement import (
    NOISE,
    EndlessGainError,
    Evaluator,
    Round,
    improving_policies,
)
from ulterior.plan.hard.problem import Problem, from_rows, heading_for_end

_REMEDY = "Give a discount below 1 or a horizon, or ask for the long-run average."
_WIDEST_SLACK = 16  # In roundings.
_LEVEL_WIDTH = 1000  # In roundings.
_LONGEST_EPISODE = 1e13  # Beyond this many steps, no digit of a value is left.
_FIRST_LEAK = 1e-3  # A leak is 1 − discount.
_LEAST_LEAK = 1e-13
_ROUNDS_OF_A_TRIAL = 100  # Before it is known that all states share one average.


def solve_total(problem: Problem, states: Labels, tol: float) -> Answer:
    """Solve a problem with no discount and no horizon."""
    paths = ShortestPath.with_free_roaming(problem, states)
    return paths.prove(paths.optimum(), tol, "policy iteration with Gauss-Seidel")


class ShortestPath:
    """A merged problem in which every state can end, and the proof of an answer to it."""

    def __init__(self, quotient: Quotient, original: Problem, states: Labels) -> None:
        self.quotient, self.problem, self._states = quotient, quotient.problem, states
        # Merging adds up probabilities, so rounding follows the rows as they were.
        self._rounding = (int(np.diff(original.row_starts).max()) + 4) * EPSILON
        self._ending = self.problem.ending()
        self._may_merge_levels = True
        self.proper_policy = heading_for_end(self.problem, self._ending)
        if (stuck := self.proper_policy == NONE).any():
            raise UnboundedError(
                f"From {self._describe(stuck.argmax())} the episode can never end and the rewards "
                "never stop, so their total is infinite or undefined. Declare a terminal state "
                f"if one is missing. Otherwise: {_REMEDY.lower()}"
            )

    @classmethod
    def with_free_roaming(cls, problem: Problem, states: Labels) -> "ShortestPath":
        """Return `problem` in the form in which earning nothing for ever counts as ending."""
        free = end_components(problem, problem.rewards == 0)
        return cls(Quotient(problem, free, np.zeros(free.size)), problem, states)

    def optimum(self) -> Round:
        """Return the last round of policy iteration. Gauss-Seidel often leaves it only one."""
        chosen = self.proper_policy.copy()
        values = Evaluator(self.problem).values_of(chosen)
        spread_from_goal(self.problem, values, chosen, EPSILON * np.abs(values).max())
        return deque(self.improve(chosen, values), maxlen=1)[0]

    def improve(self, chosen: Ints, guess: Floats | None = None) -> Iterator[Round]:
        """Yield the rounds of policy iteration, from `chosen` mended wherever it never ends."""
        never = heading_for_end(self.problem.keeping(chosen), self._ending[chosen]) == NONE
        chosen = np.where(never, self.proper_policy, chosen)
        try:
            yield from improving_policies(self.problem, chosen, guess)
        except EndlessGainError as error:
            raise UnboundedError(
                "The total reward is infinite: a policy can return to "
                f"{self._describe(error.args[0])} for ever, and gain each time. {_REMEDY}"
            ) from None

    def prove(self, last: Round, tol: float, method: str) -> Answer:
        """Return the last round's answer in the original states, with its error bound."""
        chosen, values = self.quotient.expand(last.chosen), last.values[self.quotient.block]
        return Answer(values, chosen, self.error_bound(last, tol), last.number, method)

    def error_bound(self, last: Round, tol: float) -> float:
        """Return how far the values can be from those of the policy, and from the optimal ones.

        V* − V is exactly the optimal value of the problem whose rewards are the advantages
        r + PV − V. Those are tiny, so it can be solved with every rounding error added on.
        """
        problem, values = self.problem, last.values
        advantages = problem.rewards + problem.matrix() @ values - values[problem.owners()]
        size = max(np.abs(values).max(), np.abs(problem.rewards[last.chosen]).max())
        if not (rounding := self._rounding * size):
            return 0.0
        alone = problem.keeping(last.chosen)
        alone = alone.earning(np.abs(advantages[last.chosen]) + rounding)
        below = _ceiling(alone, np.arange(problem.n_states), rounding)
        # A cycle of ties gains nothing, and must not be paid for its rounding on every turn.
        ties = end_components(problem, advantages > -NOISE * rounding)
        self._check_cycles(ties, values < -NOISE * rounding)
        gaps, chosen = problem.earning(advantages + rounding), last.chosen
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
            relaxed = ShortestPath.with_free_roaming(merged, Labels(len(found)))
            relaxed._may_merge_levels = False
            answer = relaxed.prove(relaxed.optimum(), width, "")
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
        for _, _, values, residual in improving_policies(padded, chosen):
            if values.max() > _LONGEST_EPISODE * slack:
                break
            if residual <= slack:
                return float(values.max())
    except EndlessGainError:
        pass
    return np.inf


def solve_average(problem: Problem, states: Labels, tol: float) -> tuple[Answer, Floats]:
    """Return each state's best average, and relative values. After the end, nothing is earned."""
    trial = None if problem.can_end else _shared_gain(problem, tol, _ROUNDS_OF_A_TRIAL)
    if trial is not None and not trial[0].error_bound > tol:
        return trial
    components = end_components(problem, np.ones(len(problem.rewards), np.bool_))
    if trial is None or components.size > 1:
        return _solve_by_components(problem, components, states, tol)
    return _shared_gain(problem, tol)


def _shared_gain(problem: Problem, tol: float, most: float = np.inf) -> tuple[Answer, Floats]:
    """Raise the discount until one average is proved for all states, or that stops helping.

    Each discount gets at `most` so many rounds. The relative values come second.
    """
    undiscounted = Bellman(problem)
    leak, rounds, relative = _FIRST_LEAK, 0, np.zeros(problem.n_states)
    best: Answer | None = None
    while True:
        discounted = problem._replace(discount=1 - leak)
        search = ModifiedPolicyIteration(discounted, relative=best is not None)
        start = search.bellman.first if best is None else search.bellman.improve(relative)
        values = search.narrow(start, tol / 2, most).values
        rounds += search.rounds
        backup = undiscounted.improve(proposed := values - values[0])
        gain, error = (backup.lowest + backup.highest) / 2, backup.span / 2 + backup.rounding
        if best is not None and not error < best.error_bound / 2:
            return best._replace(iterations=rounds), relative
        gains, relative = np.full(problem.n_states, gain), proposed
        best = Answer(gains, undiscounted.chosen.copy(), error, rounds, "vanishing discount")
        if not error > tol:
            return best, relative
        leak = max(leak * tol / error / 4, _LEAST_LEAK)


def _solve_by_components(
    problem: Problem, components: Components, states: Labels, tol: float
) -> tuple[Answer, Floats]:
    gains, relative, staying, inner_error = _solve_each(problem, components, tol / 2)
    quotient = Quotient(problem.earning(np.zeros(len(problem.rewards))), components, gains)
    paths = ShortestPath(quotient, problem, states)
    last = paths.optimum()
    values, chosen = last.values[quotient.block], quotient.expand(last.chosen, staying)
    error = inner_error + paths.error_bound(last, tol / 2)
    # A state that moves on collects r − gain along the way, and then the value where it settles.
    settled = quotient.stays(last.chosen)
    everyone = np.arange(problem.n_states)
    moves = problem.matrix()[chosen].multiply(~settled[:, None]).tocsr()
    rewards = np.where(settled, relative, problem.rewards[chosen] - values)
    passage = from_rows(everyone, moves, rewards, quotient.problem)
    method = "vanishing discount in each end component"
    answer = Answer(values, chosen, error, last.number, method)
    return answer, Evaluator(passage).values_of(everyone)


def _solve_each(
    problem: Problem, components: Components, tol: float
) -> tuple[Floats, Floats, Ints, float]:
    """Return the gains of staying in the components; relative values, pairs and the worst error."""
    staying = problem.best_pairs(np.where(components.inner, problem.rewards, -np.inf))
    pairs = np.flatnonzero(components.inner)
    owners = problem.owners()[pairs]
    bounds, order = grouped(components.of_state[owners], components.size)
    pairs, owners = pairs[order], owners[order]
    # This is already the answer for a component of one state.
    gains = problem.rewards[staying[owners[bounds[:-1]]]]
    relative, error = np.zeros(problem.n_states), 0.0
    matrix, closed = problem.matrix(), problem._replace(can_end=False)
    for component in np.flatnonzero(owners[bounds[:-1]] != owners[bounds[1:] - 1]):
        own = slice(*bounds[component : component + 2])
        members, local = np.unique(owners[own], return_inverse=True)
        rows, rewards = matrix[pairs[own]][:, members], problem.rewards[pairs[own]]
        shared, relative[members] = _shared_gain(from_rows(local, rows, rewards, closed), tol)
        gains[component], error = shared.values[0], max(error, shared.error_bound)
        staying[members] = pairs[own][shared.chosen]
    return gains, relative, staying, error
