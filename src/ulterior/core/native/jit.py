"""The one way in which loops are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from ulterior.core.native.cache import KernelCache
from ulterior.core.native.compiler import Helper, Kernel

F = TypeVar("F", bound=Callable[..., Any])

# Full fastmath would assume away the infinities that mark unavailable actions.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


def kernel(function: F, **options: Any) -> F:
    """Compile `function` on first call, cached on disk and free of the interpreter lock.

    Never use `parallel=True`, which does not survive a fork or a second calling thread; see
    `core.threads`.
    """
    compiled = Kernel(function, **_OPTIONS | options)
    with suppress(RuntimeError):  # A read-only install with no writable cache folder.
        compiled._cache = KernelCache(function)
    return cast(F, compiled)


def awaits_compiling(function: Any) -> bool:
    """Return whether a `kernel` has never been compiled, and would be kept for other processes."""
    cache = function._cache
    return not function.overloads and isinstance(cache, KernelCache) and cache.is_empty()


def lean_kernel(function: F) -> F:
    """A `kernel` that allocates nothing, and so need not count references; see `lean`."""
    return kernel(function, _nrt=False)


def brief_kernel(function: F) -> F:
    """A `lean_kernel` that is over sooner than it could give up the interpreter lock."""
    return kernel(function, _nrt=False, nogil=False)


def compiled_for(function: F, *arguments: Any) -> F:
    """Return a kernel's code for arguments of just these types. Its calls check none of them."""
    dispatcher: Any = function
    return cast(F, dispatcher.compile(tuple(map(dispatcher.typeof_pyval, arguments))))


def inner(function: F) -> F:
    """Compile a helper that only kernels call; it is cached as part of them."""
    # Unless it is stated, a helper inherits this option from whichever caller is compiled first.
    return cast(F, Helper(function, forceinline=False, **_OPTIONS))


def lean_inner(function: F) -> F:
    """Like `inner`, for a helper that allocates nothing. It compiles faster; see `lean`."""
    return cast(F, Helper(function, forceinline=False, _nrt=False, **_OPTIONS))


def inline(function: F) -> F:
    """Like `inner`, for a small helper in a hot loop, where a call would cost too much."""
    return cast(F, Helper(function, forceinline=True, **_OPTIONS))


def lean(function: F) -> F:
    """Like `inline`, but it counts no references to arrays, and so cannot allocate any.

    Where a helper takes a tuple of arrays, that counting can cost more than the work.
    """
    return cast(F, Helper(function, forceinline=True, _nrt=False, **_OPTIONS))


def scalar(function: F) -> F:
    """Like `lean`, with sums kept in order: over a few scattered entries, vectors are slower."""
    options = {**_OPTIONS, "fastmath": False}
    return cast(F, Helper(function, forceinline=True, _nrt=False, **options))
