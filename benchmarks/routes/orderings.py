"""Our ordering beside two others: `python -m benchmarks.routes orderings`.

Each is put under the same elimination, on one thread, and timed by the processor's clock.
METIS takes part after `pip install pymetis`.
"""

import os
import time
from collections.abc import Callable
from importlib.util import find_spec
from unittest import mock

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu

from ulterior.core.types import Ints, Sparse
from ulterior.routes import RouteLikelihood, RouteModel, Trips
from ulterior.routes.engine import tree
from ulterior.routes.engine.ordering import dissect


def metis(graph: Sparse) -> Ints:
    import pymetis

    index = pymetis.zero_copy_dtype()
    adjacency = pymetis.CSRAdjacency(graph.indptr.astype(index), graph.indices.astype(index))
    return np.asarray(pymetis.nested_dissection(adjacency)[1], np.int64)


def minimum_degree(graph: Sparse) -> Ints:
    """SuperLU's, which SciPy gives only with factors; these keep next to nothing."""
    matrix = (sparse.diags_array(1e3 * np.diff(graph.indptr) + 1) - graph).tocsc()
    symmetric = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    factors = spilu(matrix, drop_tol=1, fill_factor=1, permc_spec="MMD_AT_PLUS_A", **symmetric)
    return factors.perm_c.astype(np.int64)


def compare_orderings(work: str, model: RouteModel, trips: Trips) -> None:
    print(work)
    others = [metis, minimum_degree] if find_spec("pymetis") else [minimum_degree]
    for order in (dissect, *others):
        print(f"  {order.__name__:15}{_figures(order, model, trips)}")


@mock.patch.dict(os.environ, ULTERIOR_THREADS="1")
def _figures(order: Callable[[Sparse], Ints], model: RouteModel, trips: Trips) -> str:
    trips.network.graphs.clear()
    with mock.patch.object(tree, "dissect", side_effect=order) as called:
        likelihood = RouteLikelihood.of(trips, model.features, model.ends)
        evaluating = _cpu_seconds(lambda: likelihood.at(model.weights))
    ordering = _cpu_seconds(lambda: order(*called.call_args.args))
    return (
        f"{likelihood.journeys.graph.plan.tree.factor_start[-1]:12,} numbers in the factors; "
        f"ordering {1e3 * ordering:7.1f} ms; likelihood and gradient {1e3 * evaluating:7.1f} ms"
    )


def _cpu_seconds(run: Callable[[], object]) -> float:
    marks = [time.process_time()]
    while len(marks) < 5 or marks[-1] - marks[1] < 1:
        run()
        marks.append(time.process_time())
    return float(np.diff(marks).min())
