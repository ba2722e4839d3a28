"""Saved results: one versioned zip file of JSON and plain arrays. Loading runs no code from it."""

import dataclasses
import importlib
import json
import math
import zipfile
import zlib
from typing import Any, Self

import numpy as np

from ulterior.core.archive.revisions import Revision, revision_in
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, replacing

FORMAT_VERSION = 1
_MANIFEST = "ulterior.json"
_PACKAGES = ("analyse", "bandits", "estimate", "imitate", "io", "learn", "model", "plan", "routes")
_COMPRESS_BELOW_BYTES = 50e6


class Saveable:
    """Something that `save` can write and `load` can rebuild.

    A file names the class as "package.Class", so `ulterior.<package>` must export it. A dataclass
    is saved field by field; any other class overrides both hooks. Values may be None, booleans,
    numbers, text, arrays, sparse arrays, random generators, other saveables, and lists, tuples
    and dictionaries of these. A field added later needs a default, so that older files open.
    """

    def save(self, path: FilePath) -> None:
        """Write this to `path`, for `ulterior.load`. An earlier file survives any failure."""
        save(self, path)

    def saved_fields(self) -> dict[str, Any]:
        """Return what is written to the file."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}  # type: ignore[arg-type]

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        """Rebuild an instance from what `saved_fields` returned."""
        return cls(**fields)

    def note_source(self, path: FilePath, revision: Revision) -> None:
        """Hear which file this was loaded from. Only what goes on changing needs to know."""


def save(result: Saveable, path: FilePath) -> None:
    """Write `result` to `path` atomically."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w", compresslevel=1) as archive:
        manifest = {"version": FORMAT_VERSION, "result": _Writer(archive).encode(result)}
        archive.writestr(_MANIFEST, json.dumps(manifest, allow_nan=False), zipfile.ZIP_DEFLATED)


def load(path: FilePath) -> Any:
    """Open any result that was written by its `save` method or by a command's `--out`."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if (version := manifest["version"]) <= FORMAT_VERSION:
                result = _Reader(archive).decode(manifest["result"])
                result.note_source(path, revision_in(archive))
                return result
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    except _NewerKindError as error:
        raise InputError(f"{path} holds a {error}, which needs a newer ulterior.") from error
    except _SIGNS_OF_DAMAGE as error:
        raise InputError(
            f"{path} is not a saved ulterior result, or it is damaged or cut short ({error})."
        ) from error
    raise InputError(
        f"{path} has format version {version}, and this ulterior reads up to {FORMAT_VERSION}. "
        "Upgrade ulterior to open it."
    )


class _NewerKindError(Exception):
    """The file names a class that this release does not have."""


_SIGNS_OF_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    AttributeError,
    EOFError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class _Writer:
    """Turns values into JSON, in which every object is a one-key {tag: content}."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        # Shared parts are written once. Holding each keeps its id from being reused.
        self._written: dict[int, tuple[int, object]] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case np.generic():
                return self.encode(value.item())
            case float() if not math.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self.encode(item) for item in value]
            case tuple():
                return {"tuple": self.encode(list(value))}
            case dict():
                return {"dict": [self.encode([key, item]) for key, item in value.items()]}
            case np.random.Generator():
                return {"generator": self.encode(dict(value.bit_generator.state))}
            case np.ndarray() | Saveable():
                return self._encode_once(value)
            case _ if hasattr(value, "tocsr"):
                rows = value.tocsr()
                return {"sparse": self.encode([rows.data, rows.indices, rows.indptr, rows.shape])}
        raise InputError(
            f"A {type(value).__name__} cannot be saved: saved files hold data, and never code."
        )

    def _encode_once(self, value: Any) -> Any:
        if id(value) in self._written:
            return {"same": self._written[id(value)][0]}
        number = len(self._written)
        self._written[id(value)] = number, value
        if isinstance(value, Saveable):
            kind = _kind_of(type(value))
            fields = {name: self.encode(item) for name, item in value.saved_fields().items()}
            return {"object": [number, kind, fields]}
        if value.dtype.hasobject:
            raise InputError("An array of Python objects cannot be saved; use numbers or text.")
        small = value.nbytes < _COMPRESS_BELOW_BYTES
        self._archive.compression = zipfile.ZIP_DEFLATED if small else zipfile.ZIP_STORED
        with self._archive.open(f"{number}.npy", "w", force_zip64=True) as member:
            np.save(member, value, allow_pickle=False)
        return {"array": number}


class _Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._read: dict[int, Any] = {}

    def decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self.decode(item) for item in value]
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": items}:
                return dict(self.decode(items))
            case {"generator": state}:
                return _generator(self.decode(state))
            case {"sparse": parts}:
                return _sparse(*self.decode(parts))
            case {"same": number}:
                return self._read[number]
            case {"array": number}:
                with self._archive.open(f"{number}.npy") as member:
                    self._read[number] = np.lib.format.read_array(member, allow_pickle=False)
                return self._read[number]
            case {"object": [number, kind, fields]}:
                decoded = {name: self.decode(item) for name, item in fields.items()}
                self._read[number] = _class_of(kind).from_saved_fields(decoded)
                return self._read[number]
            case dict():
                raise _NewerKindError(f"value of the kind {list(value)}")
        return value


def _kind_of(cls: type) -> str:
    root, _, path = cls.__module__.partition(".")
    kind = f"{path.partition('.')[0]}.{cls.__name__}"
    if root != "ulterior" or _class_of(kind) is not cls:
        raise InputError(f"A {cls.__name__} cannot be saved: only ulterior's own classes can.")
    return kind


def _class_of(kind: str) -> type[Saveable]:
    package, _, name = kind.partition(".")
    if package in _PACKAGES:
        cls = getattr(importlib.import_module(f"ulterior.{package}"), name, None)
        if isinstance(cls, type) and issubclass(cls, Saveable):
            return cls
    raise _NewerKindError(kind)


def _generator(state: dict[str, Any]) -> np.random.Generator:
    random = np.random
    kinds = (random.PCG64, random.PCG64DXSM, random.MT19937, random.Philox, random.SFC64)
    bits: Any = {kind.__name__: kind for kind in kinds}[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _sparse(data: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> Any:
    from scipy import sparse

    matrix = sparse.csr_array((data, indices, indptr), shape=shape)
    matrix.check_format(full_check=True)  # Kernels index with these unchecked.
    return matrix
