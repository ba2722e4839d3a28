import numba
import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ulterior.core.native.barrier import new_barrier, tasks
from ulterior.core.threads import one_blas_thread, together


@numba.njit(nogil=True)
def add_up(barrier, rows):
    """Each cell gains 1 more than the least of the row before, so row k ends as all k."""
    for step, part in tasks(barrier, len(rows) - 1, rows.shape[1]):
        rows[step + 1, part] += rows[step].min() + 1


@pytest.mark.parametrize(("planned", "started"), [(1, 1), (2, 2), (5, 5), (8, 3), (4, 1)])
def test_each_task_is_done_once_and_after_the_step_before(planned, started, monkeypatch):
    monkeypatch.setenv("ULTERIOR_THREADS", "8")
    rows, barrier = np.zeros((20_000, 8), np.int64), new_barrier(8, planned)
    together(lambda: add_up(barrier, rows), started)
    assert (np.arange(len(rows)) == rows.T).all()


def blas_threads():
    return min(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def test_limits_that_overlap_leave_numpy_its_threads():
    """As two fits do in two threads: the first to begin is also the first to end."""
    with threadpool_limits(2, "blas"):
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        during = blas_threads()
        second.__exit__(None, None, None)
        assert (during, blas_threads()) == (1, 2)
