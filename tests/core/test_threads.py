import numpy  # noqa: F401  It loads BLAS.
from threadpoolctl import threadpool_info, threadpool_limits

from ulterior.core.threads import one_blas_thread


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
