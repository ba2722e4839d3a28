"""The one way in which loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

# Full fastmath would assume away the infinities that mark unavailable actions.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def kernel(function: F) -> F:
    """Compile `function` on first call, cached on disk and free of the interpreter lock.

    Numba's cache notices an edit only to the kernel's own file. Never use `parallel=True`, which
    does not survive a fork or a second calling thread; see `core.threads`.
    """
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # A read-only install with no writable cache folder.
        return inner(function)


def inner(function: F) -> F:
    """Compile a helper that only kernels call; it is cached as part of them."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def inline(function: F) -> F:
    """Like `inner`, for a small helper in a hot loop, where a call would cost too much."""
    return cast(F, numba.njit(forceinline=True, **_OPTIONS)(function))


def scalar(function: F) -> F:
    """Like `inline`, for loops over a few scattered entries. It cannot allocate arrays.

    Sums keep their order, so they are not vectorised: setting that up costs more than a short loop.
    """
    options = {**_OPTIONS, "fastmath": False, "_nrt": False}
    return cast(F, numba.njit(forceinline=True, **options)(function))
