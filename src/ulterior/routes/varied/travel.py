"""Travel with features of the traveller or the destination, with link size, or with nests.

A segment with many destinations has its own elimination. Where segments are many and small, or the
model is nested, `engine.iteration` solves for each destination in each segment. `methods` chooses.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import logsumexp

from ulterior.core.arrays import grouped, members, segment_of, sums_by
from ulterior.core.errors import InputError, UnboundedError
from ulterior.core.native.simd import WIDTH
from ulterior.core.text import counted
from ulterior.core.threads import map_threads
from ulterior.core.types import Floats, Ints, Sparse
from ulterior.routes.engine.graph import DivergenceError
from ulterior.routes.engine.iteration import Solution, sweep_order
from ulterior.routes.engine.journeys import NONE, Journeys, divergence
from ulterior.routes.engine.walks import Walks
from ulterior.routes.features import RouteFeatures
from ulterior.routes.travel import Loading, Part, Travel
from ulterior.routes.trips import Trips
from ulterior.routes.varied.choices import Choices
from ulterior.routes.varied.segments import Segments

MOST_WORK = 2e10
"""The most solves × arcs in one pass of the iteration, which is then an hour or more of a core."""

_MOST_BYTES_KEPT = 1 << 30
_MOST_SHARES = 64  # Of a pass, for threads to take.
_LARGEST_LOG_SCALE = 30


class VariedTravel(Travel):
    """Its journeys are solved in `batches`. Batch b has a column for each of `leaders[b]`.

    A leader is a journey that stands for all those whose `column` is its own.
    """

    is_uniform = False
    batches: list[Ints]
    leaders: list[Ints]
    column: Ints

    def __init__(self, journeys: Journeys, segments: Segments, base: Floats | float) -> None:
        super().__init__(journeys, segments.design, base)
        self.segments, self._kept, self._room = segments, dict[Any, Any](), _MOST_BYTES_KEPT
        self._at_fault: Ints = np.zeros(1, np.int64)

    def rewards(self, weights: Floats, extra: Floats | float = 0.0) -> Floats:
        """Return those of one journey: the last whose sum seemed to diverge, if any did."""
        each = self._rewards(self._at_fault, weights, self.base + extra)[:-WIDTH]
        return each[:, logsumexp(each, axis=0).argmax()]

    def values(self, weights: Floats, extra: Floats | float = 0.0) -> Floats:
        return self._pass(partial(self._solve, weights, None, extra)).values

    def load(self, weights: Floats, counts: Floats, extra: Floats | float = 0.0) -> Loading:
        return self._pass(partial(self._solve, weights, counts, extra))

    def follow(self, trips: Trips) -> tuple[Sparse, Walks]:
        return self.earned(walks := Walks.of(self.journeys, trips)), walks

    def earned(self, walks: Walks) -> Sparse:
        """Return the features that each journey earns on its walk."""
        return self._earned(walks, self.column)

    def _earned(self, walks: Walks, column: Ints) -> Sparse:
        taken, owners = walks.matrix(self.design.shape[0]) @ self.design, self.segments.owners
        for which, leaders in zip(self.batches, self.leaders, strict=True):
            start, entries = members(taken.indptr, which)
            places = taken.indices[entries], column[which][segment_of(start)]
            taken.data[entries] *= self._multipliers(leaders)[places]
        return taken @ sparse.eye_array(self.journeys.design.shape[1], format="csr")[owners]

    def _solve(self, weights: Floats, counts: Floats | None, extra: Any, batch: int) -> Loading:
        """Return the values of a batch's journeys; and given `counts`, their flows and totals."""
        raise NotImplementedError

    def _pass(self, solve: Callable[[int], Loading], *shape: int) -> Loading:
        values = np.empty((len(self.journeys.starts), *shape))

        def share(batches: Ints) -> tuple[Any, Any]:
            flows = totals = 0.0
            for batch in batches.tolist():
                try:
                    found: Any = solve(batch)
                except DivergenceError:
                    self._at_fault = self.leaders[batch]
                    raise
                values[self.batches[batch]] = found.values
                flows, totals = flows + found.flows, totals + found.totals
            return flows, totals

        flows, totals = zip(*map_threads(share, self._shares()), strict=True)
        return Loading(values, np.sum(flows, axis=0), np.sum(totals, axis=0))

    def _shares(self) -> list[Ints]:
        return np.array_split(np.arange(len(self.batches)), min(len(self.batches), _MOST_SHARES))

    def _rewards(self, leaders: Ints, weights: Floats, added: Floats | float = 0.0) -> Floats:
        """Return a column for each leader, with the rows for stopping that `Solution` needs."""
        scaled = self._multipliers(leaders) * weights[self.segments.owners, None]
        rewards = np.asarray(self._with_stops @ scaled)
        if np.any(added):
            rewards[:-WIDTH] += np.asarray(added)[..., None]
        return rewards

    def shared_rewards(self, leader: Ints, weights: Floats, extra: Floats | float) -> Floats:
        return self._rewards(leader, weights, self.base + extra)[:-WIDTH, 0]

    def loading(self, leaders: Ints, values: Floats, flows: Floats) -> Loading:
        """Add up flows that have a column for each leader."""
        totals = np.einsum("ij,ij->i", self._transposed @ flows, self._multipliers(leaders))
        return Loading(values, flows @ np.ones(len(leaders)), sums_by(self.segments.owners, totals))

    def _multipliers(self, leaders: Ints) -> Floats:
        return np.asarray(self._keep(self.segments.multipliers, leaders, "multipliers"))

    def _keep(self, make: Callable[[Ints], Any], leaders: Ints, what: str) -> Any:
        """Return `make(leaders)`, which is made only once while there is room."""
        if (found := self._kept.get(key := (what, leaders.tobytes()))) is None:
            found = make(leaders)
            if self._room > found.nbytes:
                self._kept[key], self._room = found, self._room - found.nbytes
        return found

    @cached_property
    def _with_stops(self) -> Sparse:
        return sparse.vstack([self.design, sparse.csr_array((WIDTH, self.design.shape[1]))], "csr")

    @cached_property
    def _transposed(self) -> Sparse:
        return self.design.T.tocsr()


class SegmentedTravel(VariedTravel):
    """A batch is a segment, and is eliminated."""

    def __init__(
        self, journeys: Journeys, segments: Segments, base: Floats | float, batch_of: Ints
    ) -> None:
        super().__init__(journeys, segments, base)
        start, order = grouped(batch_of, 0)
        self.batches, self.column = np.split(order, start[1:-1]), np.zeros(len(order), np.int64)
        self.leaders = [which[:1] for which in self.batches]
        self._own = [journeys.only(which) for which in self.batches]
        size = 16 * int(journeys.graph.plan.tree.factor_start[-1])
        self._keeps_factors = size * len(self.batches) < _MOST_BYTES_KEPT / 4

    def parts(self, weights: Floats) -> Iterator[Part]:
        for which, journeys in zip(self.batches, self._own, strict=True):
            self._at_fault, rewards = which[:1], self.shared_rewards(which[:1], weights, 0.0)
            yield Part(which, journeys, rewards, journeys.values(rewards))
            journeys.sums.release()

    def _solve(self, weights: Floats, counts: Floats | None, extra: Any, batch: int) -> Loading:
        journeys, leaders = self._own[batch], self.leaders[batch]
        rewards = self.shared_rewards(leaders, weights, extra)
        if counts is None:
            found = Loading(journeys.values(rewards), np.zeros(0), np.zeros(0))
        else:
            values, flows = journeys.flows(rewards, counts[self.batches[batch]])
            found = self.loading(leaders, values, flows[:, None])
        if not self._keeps_factors:
            journeys.sums.release()
        return found

    def _shares(self) -> list[Ints]:
        """A large elimination uses every thread itself, and several at once would fill memory."""
        return super()._shares() if self._keeps_factors else [np.arange(len(self.batches))]


class IteratedTravel(VariedTravel):
    """A batch is some nearby destinations, each in one segment, and is solved by iteration.

    Attributes:
        nests: The attributes x of each state's link, in μ = exp(ω · x), with a column for each
            weight.
    """

    def __init__(
        self, journeys: Journeys, segments: Segments, base: Floats | float, features: RouteFeatures
    ) -> None:
        super().__init__(journeys, segments, base)
        graph, self._features = journeys.graph, features
        # The order of elimination keeps together the states that are near each other.
        keys = graph.plan.rank[journeys.goals] * np.int64(len(segments.of)) + segments.of
        _, self._firsts, self._solve_of = np.unique(keys, return_index=True, return_inverse=True)
        self.n_solves, self.column = len(self._firsts), self._solve_of % WIDTH
        self.is_nested = features.n_nests > 0

    @cached_property
    def batches(self) -> list[Ints]:  # type: ignore[override]
        if self.n_solves * (n_arcs := len(self.journeys.arc_links)) > MOST_WORK:
            raise InputError(
                f"This model needs {counted(self.n_solves, 'solve')} of the whole network, and on "
                f"this one the most is {int(MOST_WORK / n_arcs):,}. Link size takes one for each "
                "pair, and otherwise it is one for each destination and kind of traveller. Give "
                "fewer pairs, or round the travellers' columns to a few values."
            )
        start, order = grouped(self._solve_of // WIDTH, 0)
        return np.split(order, start[1:-1])

    @cached_property
    def leaders(self) -> list[Ints]:  # type: ignore[override]
        return list(np.pad(self._firsts, (0, -self.n_solves % WIDTH), "edge").reshape(-1, WIDTH))

    @cached_property
    def nests(self) -> Sparse:
        journeys = self.journeys
        links = np.full(journeys.graph.n_states, NONE)
        links[journeys.graph.heads] = journeys.arc_links
        if journeys.ends.origin == "link":
            links[journeys.starts] = journeys.origins
        attributes = self._features.nest_attributes(journeys.network)
        attributes.resize(attributes.shape[0] + 1, journeys.design.shape[1])
        return attributes[links]

    def parts(self, weights: Floats) -> Iterator[Part]:
        """A part's rewards are the logs of its choice probabilities, all but that of stopping."""
        n_arcs = len(self.journeys.arc_links)
        for batch, which in enumerate(self.batches):
            self._at_fault = self.leaders[batch]
            solution = self._solution(self.leaders[batch], weights, 0.0)
            for column in np.unique(self.column[which]).tolist():
                own = which[self.column[which] == column]
                logs = np.minimum(solution.log_chances(np.arange(n_arcs + WIDTH), column), 0)
                has_route = np.isfinite(solution.values(self.journeys.starts[own], column))
                totals = np.where(has_route, -logs[n_arcs + column], -np.inf)
                yield Part(own, self.journeys.only(own), logs[:n_arcs], totals)

    def observed(
        self, weights: Floats, counts: Floats | None, walks: Any, extra: Floats | float = 0.0
    ) -> Loading:
        def solve(batch: int) -> Loading:
            taken = self._choices(batch, weights, walks, extra)
            if counts is None:
                return Loading(taken.values, np.zeros(0), np.zeros(0))
            flows, by_scale = taken.derivatives(counts[self.batches[batch]], self.is_nested)
            return self._scaled_loading(self.leaders[batch], taken.values, flows, by_scale)

        return self._pass(solve)

    def bends(
        self, weights: Floats, counts: Floats, walks: Walks, extra: Any, directions: Floats
    ) -> tuple[Floats, Floats]:
        """Return minus the log-likelihood's Hessian, and each trip's gradient, along some rows."""
        by_state = self.nests @ directions.T if self.is_nested else None

        def solve(batch: int) -> Loading:
            rates = (self._rewards(self.leaders[batch], each) for each in directions)
            taken = self._choices(batch, weights, walks, extra)
            matrix, scores = taken.bends(counts[self.batches[batch]], rates, by_state)
            return Loading(scores, np.zeros(0), matrix)

        scores, _, matrix = self._pass(solve, len(directions))
        return matrix, scores

    def beginnings(self, weights: Floats, walks: Walks) -> Floats:
        """Return the log-probability that each journey begins with its walk."""

        def solve(batch: int) -> Loading:
            return Loading(
                self._choices(batch, weights, walks, 0.0).begun, np.zeros(0), np.zeros(0)
            )

        return self._pass(solve).values

    def link_sizes(self, weights: Floats, which: Ints) -> Floats:
        """Return how often each of some journeys is expected on each link, but for its last."""
        journeys, columns = self.journeys, np.arange(WIDTH)
        leaders = np.resize(which, WIDTH)
        try:
            solution = self._solution(leaders, weights, 0.0, keep=False)
            flows = solution.flows(journeys.starts[leaders], columns, np.ones(WIDTH))[:-WIDTH]
        except DivergenceError:
            self._at_fault = leaders
            why = divergence(journeys, self.rewards(weights))
            raise UnboundedError(
                f"Link size cannot be found at its reference weights. {why}"
            ) from None
        sizes = self._entering @ flows
        if journeys.ends.origin == "link":
            sizes[journeys.origins[leaders], columns] += 1
        if journeys.ends.destination == "link":
            sizes[journeys.destinations[leaders], columns] = 0
        return np.asarray(sizes[:, : len(which)])

    def _solve(self, weights: Floats, counts: Floats | None, extra: Any, batch: int) -> Loading:
        which, leaders = self.batches[batch], self.leaders[batch]
        solution = self._solution(leaders, weights, extra)
        values = solution.values(*(places := (self.journeys.starts[which], self.column[which])))
        if counts is None:
            return Loading(values, np.zeros(0), np.zeros(0))
        flows = solution.flows(*places, counts[which])
        by_scale = solution.by_log_scale(flows) if self.is_nested else None
        return self._scaled_loading(leaders, values, flows, by_scale)

    def _choices(self, batch: int, weights: Floats, walks: Walks, extra: Any) -> Choices:
        which, solution = self.batches[batch], self._solution(self.leaders[batch], weights, extra)
        start, steps = members(walks.start, which)
        taken = Walks(start, walks.arcs[steps])
        return Choices(solution, self.journeys.only(which), self.column[which], taken)

    def _scaled_loading(
        self, leaders: Ints, values: Floats, flows: Floats, by_scale: Floats | None
    ) -> Loading:
        values, flows, totals = self.loading(leaders, values, flows[:-WIDTH])
        return Loading(
            values, flows, totals if by_scale is None else totals + by_scale @ self.nests
        )

    def _scales(self, weights: Floats) -> Floats:
        if not self.is_nested:
            return np.ones(self.journeys.graph.n_states)
        if np.abs(logs := self.nests @ weights).max() > _LARGEST_LOG_SCALE:
            raise DivergenceError
        return np.asarray(np.exp(logs))

    def _solution(self, leaders: Ints, weights: Floats, extra: Any, keep: bool = True) -> Solution:
        journeys, rewards = self.journeys, self._rewards(leaders, weights, self.base + extra)
        graph, goals, own = journeys.graph, journeys.goals[leaders], rewards[:-WIDTH]
        if journeys.ends.first_arrival:
            own[journeys.arc_passes[:, None] == journeys.destinations[leaders]] = -np.inf

        def ordered(goals: Ints) -> Ints:
            return sweep_order(graph, self._useful, own @ np.full(WIDTH, 1 / WIDTH), goals)

        order = self._keep(ordered, goals, "order") if keep else ordered(goals)
        return Solution(graph, order, goals, rewards, self._scales(weights))

    @cached_property
    def _useful(self) -> Any:
        """As in the elimination, a loop that no journey can reach is no divergence."""
        return self.journeys.graph.arcs_between(self.journeys.starts, self.journeys.goals)

    @cached_property
    def _entering(self) -> Sparse:
        links = self.journeys.arc_links
        arcs, shape = np.flatnonzero(links != NONE), (len(self.journeys.network.links), len(links))
        return sparse.csr_array((np.ones(len(arcs)), (links[arcs], arcs)), shape)
