"""What the GPU's engines share: `Sweeps`, with the model and the data kept on the device.

They take NumPy's arrays and return them, as the compiled engines do. Given `Parametric` rewards
they form those on the GPU too, so that a pass sends it only the parameters.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from ulterior.core.arrays import sums_by
from ulterior.core.resources import require_memory
from ulterior.core.types import Floats, Ints
from ulterior.model.features import Features
from ulterior.model.mdp import MDP
from ulterior.plan.equations import Array
from ulterior.plan.soft.device import programs
from ulterior.plan.soft.device.layout import Layout, Table, fetch, put
from ulterior.plan.soft.device.programs import Places, Probes, Tangents
from ulterior.plan.soft.device.runtime import Parametric, on_gpu, require_room
from ulterior.plan.soft.kernels import Cells
from ulterior.plan.soft.sweeps import NO_KEYS, Derivatives, Precision, Sweeps, Weighting

T = TypeVar("T")

_COPIES_KEPT = 10


class DeviceSweeps(Sweeps):
    """Every solution is exact, whatever precision is asked for."""

    device = "gpu"

    def __init__(self, mdp: MDP) -> None:
        super().__init__(mdp)
        self.layout = Layout(mdp)
        self._copies: dict[tuple[int, str], tuple[object, Any]] = {}

    @abstractmethod
    def _solve_for(self, rewards: Array, places: Places) -> Array | None:
        """Return V at the places, given a reward for each state or pair at one step or at each."""

    @abstractmethod
    def _flows(self, sources: Cells, by_pair: bool, by_step: bool) -> Array:
        """Return the discounted flows through each pair or state, with a first axis for time."""

    @abstractmethod
    def _carry(
        self, table: Table, cells: Cells, by: Weighting, probes: Probes | None, start: Tangents
    ) -> Tangents:
        """Return `start` after the derivative's sweep."""

    @on_gpu()
    def _solve(self, pair_rewards: Any, keys: Ints, precision: Precision) -> Floats | None:
        if isinstance(given := pair_rewards, Parametric):
            self._by_step, table = bool(given.features.by_step), self._table(given.features)
            rewards = programs.rewards_of(given.function, put(given.parameters), table)
        else:
            self._by_step, rewards = given.ndim == 2, put(np.atleast_2d(given))
        found = self._solve_for(rewards, self._places(keys, self.mdp.n_states))
        return None if found is None else fetch(found)[: len(keys)]

    @on_gpu()
    def _move(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.layout.move(mdp)

    @on_gpu()
    def flows(self, sources: Cells) -> Floats:
        found: Floats = fetch(self._flows(sources, True, self._by_step))
        return found if self._by_step else found[0]

    @on_gpu()
    def flows_by_step(self, sources: Cells) -> Floats:
        return np.asarray(fetch(self._flows(sources, True, True)))

    @on_gpu()
    def feature_gap(
        self, of: Parametric, expert: Floats | Cells, sources: Cells
    ) -> tuple[float, Floats]:
        """Return Σ expert · r, and the gradient of that less Σ sources · V in the parameters.

        Args:
            of: The rewards that it was solved for.
            expert: A mass for each pair; or if the features vary, by time * pairs + pair.
        """
        table, by_pair = self._table(of.features), of.features.by_pair

        def by_row() -> Array:
            masses, n_pairs = expert, len(self.mdp.pairs)
            if isinstance(masses, Cells):
                masses = sums_by(*masses, table.n_steps * n_pairs).reshape(-1, n_pairs)
            return put(of.features.for_rows(masses).reshape(table.n_steps, -1))

        masses = (
            self._copy(expert, str(by_pair), by_row),
            self._flows(sources, by_pair, self._by_step),
        )
        earned, gradient = fetch(
            programs.feature_gap(of.function, put(of.parameters), table, *masses)
        )
        return float(earned), gradient

    @on_gpu()
    def differentiate(
        self, features: Features, cells: Cells, by: Weighting, probes: Ints = NO_KEYS
    ) -> Derivatives:
        count, table, mdp = len(features), self._table(features), self.mdp
        require_memory(32.0 * len(probes) * count, "The scores", "Use Hessian errors.")
        asked = self._copy(probes, "probes", lambda: _probes(mdp, probes))
        n_rows = 0 if asked is None else len(asked.pairs)
        require_room(
            8.0 * count * (3 * len(mdp.pairs) + 3 * mdp.n_states + 2 * n_rows),
            f"The curvature of {count:,} features over {mdp.n_states:,} states",
            "Use fewer features, or the CPU.",
        )
        shapes = (mdp.n_states, count), (count, count), count, (n_rows, count), (n_rows, count)
        found = self._carry(table, cells, by, asked, Tangents(*map(jnp.zeros, shapes)))
        covariance, sizes, *probed = fetch(found[1:])
        rows = (each[n_rows - len(probes) :] for each in probed)
        return Derivatives((covariance + covariance.T) / 2, sizes, *rows)

    def _copy(self, original: object, kind: str, make: Callable[[], T]) -> T:
        """Return the GPU's copy of something that never changes, making it only the first time."""
        key = id(original), kind  # The entry keeps the original alive, and so its id.
        self._copies[key] = entry = self._copies.pop(key, None) or (original, make())
        if len(self._copies) > _COPIES_KEPT:
            del self._copies[next(iter(self._copies))]
        found: T = entry[1]
        return found

    def _table(self, features: Features) -> Table:
        return self._copy(features, "", lambda: Table.of(features))

    def _places(self, keys: Ints, width: int) -> Places:
        return self._copy(keys, str(width), lambda: places_of(*np.divmod(keys, width)))

    def _spread(self, cells: Cells, steps: range, width: int) -> Array:
        """Return some steps of a sparse array whose keys are time * width + column."""
        values = self._copy(cells.values, "padded", lambda: put(_padded(cells.values, 0)))
        places, shape = self._places(cells.keys, width), (len(steps), width)
        return programs.scattered(places, values, np.int32(steps.start), shape)


def places_of(times: Ints, columns: Ints) -> Places:
    return Places(put(_padded(times, -1), np.int32), put(_padded(columns, 0), np.int32))


def _padded(array: Any, filler: int) -> Any:
    """Lengthen it to a power of two, since each new length is compiled for."""
    length = 1 << max(len(array) - 1, 1023).bit_length()
    return np.pad(array, (0, length - len(array)), constant_values=filler)


def _probes(mdp: MDP, keys: Ints) -> Probes | None:
    if not len(keys):
        return None
    times, pairs = np.divmod(keys, len(mdp.pairs))
    counts = np.bincount(times, minlength=mdp.horizon or 1)
    pairs = np.pad(pairs, (most := counts.max(), 0))
    arrays = pairs, mdp.pairs.states[pairs], most + np.cumsum(counts), np.arange(most)
    return Probes(*(put(each, np.int32) for each in arrays))
