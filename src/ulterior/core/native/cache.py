"""Numba's cache on disk, keyed on everything that is compiled into a kernel.

Numba itself notices an edit only to the kernel's own file, and pip leaves its cache behind. So an
upgrade that mended a helper or a constant in another file would go on running the old code.
"""

import functools
import glob
import hashlib
import sys
from contextlib import suppress
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import caching
from numba.extending import is_jitted


class _Naming(caching.CompileResultCacheImpl):  # type: ignore[misc]
    """Puts the key in the files' names: an old index may name classes that no longer exist."""

    def __init__(self, function: Any) -> None:
        self.key = key_of(function.__module__)
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return f"{super().get_filename_base(fullname, abiflags)}.{self.key}"


class _Files(NamedTuple):
    """Gives each signature an index of its own.

    Two processes that added to one index at once could each point it at the other's code.
    """

    folder: str
    name: str

    def load(self, signature: Any) -> Any:
        return self._index_of(signature).load(signature)

    def save(self, signature: Any, compiled: Any) -> None:
        self._index_of(signature).save(signature, compiled)

    def _index_of(self, signature: Any) -> Any:
        digest = hashlib.sha256(repr(signature).encode()).hexdigest()[:8]
        # With no date on it, a kernel outlives an upgrade that leaves its key as it was.
        return caching.IndexDataCacheFile(self.folder, f"{self.name}.{digest}", source_stamp=None)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """The cache of one kernel. Making one raises `RuntimeError` if there is nowhere to write."""

    _impl_class = _Naming

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base)

    def is_empty(self) -> bool:
        return not any(Path(self.cache_path).glob(f"{glob.escape(self._impl.filename_base)}.*.nbc"))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        kernel = self._impl.filename_base.rpartition("-")[0]
        with suppress(OSError):  # A full disk costs only the time to compile again.
            for path in Path(self.cache_path).glob(f"{kernel}-*.nb[ic]"):
                if self._impl.key not in path.name:
                    path.unlink(missing_ok=True)
            super().save_overload(signature, compiled)


@functools.cache
def key_of(name: str) -> str:
    """Return a digest of a module's source, its constants, and the modules that it draws on."""
    module = sys.modules[name]
    digest = hashlib.sha256(Path(module.__file__ or "").read_bytes() + numba.__version__.encode())
    for label, value in list(vars(module).items()):
        if not label.startswith("__"):
            digest.update(_trace_of(value, name).encode())
    return digest.hexdigest()[:12]


def _trace_of(value: Any, user: str) -> str:
    """Return text that changes whenever `value` would compile to something else."""
    if isinstance(value, Number | str | np.generic | np.dtype):
        return repr(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{value.tobytes().hex()}"
    if isinstance(value, tuple):
        return repr([_trace_of(item, user) for item in value])
    is_module = isinstance(value, ModuleType)
    home = value.__name__ if is_module else getattr(value, "__module__", None) or ""
    if not home.startswith("ulterior.") or home == user:
        return ""
    if isinstance(value, type) and issubclass(value, tuple):
        fields = getattr(value, "__annotations__", {})  # A named tuple compiles to positions.
        return _trace_of(tuple(fields.items()), user)
    if is_module and hasattr(value, "__path__"):  # A package holds whatever is imported so far.
        return ""
    return key_of(home) if is_module or is_jitted(value) or _extends_numba(home) else ""


@functools.cache
def _extends_numba(name: str) -> bool:
    """Return whether a module uses Numba directly, so that even its plain functions make code."""
    source = Path(sys.modules[name].__file__ or "").read_bytes()
    signs = b"from numba", b"import numba", b"from llvmlite", b"native.compiler"
    return any(sign in source for sign in signs)
