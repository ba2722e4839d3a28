"""Saved results: one versioned zip file of JSON and plain arrays. Loading runs no code from it."""

import dataclasses
import importlib
import json
import math
import zipfile
import zlib
from typing import Any, Self, TypeAlias

import numpy as np

from ulterior.core.archive.migrations import CONTAINERS, FORMAT_VERSION, Record, migrate, records_in
from ulterior.core.archive.schemas import SCHEMAS
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, replacing

_MANIFEST = "ulterior.json"
_TAGS = {schema.location: tag for tag, schema in SCHEMAS.items()}
_COMPRESS_BELOW_BYTES = 50e6

Revision: TypeAlias = tuple[int, ...]
"""The checksums of a saved file's parts. Unlike its date, they change only with its content."""


class Saveable:
    """Something that `save` can write and `load` can rebuild.

    Each kind has a row in `schemas`. A dataclass is saved field by field; any other class overrides
    both hooks. Values may be None, booleans, numbers, text, arrays, sparse arrays, random
    generators, other saveables, and lists, tuples and dictionaries of these.
    """

    def save(self, path: FilePath) -> None:
        """Write this to `path`, for `ulterior.load`. An earlier file survives any failure."""
        with replacing(path) as draft, zipfile.ZipFile(draft, "w", compresslevel=1) as archive:
            manifest = {"version": FORMAT_VERSION, "result": _Writer(archive).encode(self)}
            archive.writestr(_MANIFEST, json.dumps(manifest, allow_nan=False), zipfile.ZIP_DEFLATED)

    def saved_fields(self) -> dict[str, Any]:
        """Return what is written to the file, by the names of the attributes."""
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        return {field.name: getattr(self, field.name) for field in fields}

    @classmethod
    def from_saved_fields(cls, fields: dict[str, Any]) -> Self:
        """Rebuild an instance from what `saved_fields` returned."""
        return cls(**fields)

    def note_source(self, path: FilePath, revision: Revision) -> None:
        """Hear which file this was loaded from. Only what goes on changing needs to know."""


def load(path: FilePath) -> Any:
    """Open any result that was written by its `save` method or by a command's `--out`."""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if (version := manifest["version"]) > FORMAT_VERSION:
                raise _UnknownError(f"format version {version}")
            record = _Reader(archive).decode(manifest["result"])
            migrate(record, version)
            result = _build(record)
            result.note_source(path, _revision_in(archive))
            return result
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot open {path}: {error.strerror}.") from error
    except _UnknownError as error:
        raise InputError(
            f"{path} was saved by a newer ulterior: this one does not know its {error}. "
            "Upgrade ulterior to open it."
        ) from error
    except _SIGNS_OF_DAMAGE as error:
        raise InputError(
            f"{path} is not a saved ulterior result, or it is damaged or cut short ({error})."
        ) from error


def _revision_in(archive: zipfile.ZipFile) -> Revision:
    return tuple(member.CRC for member in archive.infolist())


def revision_at(path: FilePath) -> Revision | None:
    """Return the revision that `path` holds now, or None if there is no such file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _revision_in(archive)
    except FileNotFoundError:
        return None
    except (OSError, zipfile.BadZipFile):
        return ()


class _UnknownError(Exception):
    """The file is sound, but has something that only a later release writes."""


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
            return {"object": [number, *self._encode_fields(value)]}
        if value.dtype.hasobject:
            raise InputError("An array of Python objects cannot be saved; use numbers or text.")
        small = value.nbytes < _COMPRESS_BELOW_BYTES
        self._archive.compression = zipfile.ZIP_DEFLATED if small else zipfile.ZIP_STORED
        with self._archive.open(f"{number}.npy", "w", force_zip64=True) as member:
            np.save(member, value, allow_pickle=False)
        return {"array": number}

    def _encode_fields(self, value: Saveable) -> tuple[str, dict[str, Any]]:
        state, cls = value.saved_fields(), type(value)
        if (tag := _TAGS.get(f"{cls.__module__}.{cls.__qualname__}")) is None:
            raise InputError(f"A {cls.__name__} cannot be saved: only ulterior's own classes can.")
        named = SCHEMAS[tag].attributes
        fields = {name: state.pop(key) for name, key in named.items() if key in state}
        if "user_attributes" in fields:  # A user may have chosen this very name.
            state["user_attributes"] = fields.pop("user_attributes")
        if state:
            fields["user_attributes"] = state
        return tag, {name: self.encode(item) for name, item in fields.items()}


class _Reader:
    """Undoes `_Writer`, but leaves each object as a `Record`."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._read: dict[int, Any] = {}
        self._n_records_met = 0

    def decode(self, value: Any) -> Any:
        if not isinstance(value, CONTAINERS):
            return value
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
                self._n_records_met += isinstance(self._read[number], Record)
                return self._read[number]
            case {"array": number}:
                with self._archive.open(f"{number}.npy") as member:
                    self._read[number] = np.lib.format.read_array(member, allow_pickle=False)
                return self._read[number]
            case {"object": [number, tag, fields]}:
                record = Record(tag, {})
                for name, item in fields.items():
                    before = self._n_records_met
                    record.fields[name] = decoded = self.decode(item)
                    if self._n_records_met == before:
                        record.plain[id(decoded)] = decoded
                self._read[number] = record
                self._n_records_met += 1
                return record
        raise _UnknownError(f"kind of value {list(value)}")


def _build(result: Record) -> Any:
    """Return the object that `result` stands for, once every record in it is known to fit."""
    records = list(records_in(result, set()))
    for record in records:
        if record.tag not in SCHEMAS:
            raise _UnknownError(f"kind {record.tag!r}")
        if unknown := record.fields.keys() - SCHEMAS[record.tag].attributes.keys():
            raise _UnknownError(f"field {min(unknown)!r} of the kind {record.tag!r}")
    built: dict[Record, Saveable] = {}

    def with_objects(value: Any) -> Any:
        if not isinstance(value, CONTAINERS):
            return built[value] if isinstance(value, Record) else value
        if isinstance(value, dict):
            return {key: with_objects(item) for key, item in value.items()}
        return type(value)(map(with_objects, value))

    for record in records:
        location, attributes = SCHEMAS[record.tag]
        fields = {
            attributes[name]: item if id(item) in record.plain else with_objects(item)
            for name, item in record.fields.items()
        }
        fields = fields.pop("user_attributes", {}) | fields
        module, _, name = location.rpartition(".")
        built[record] = getattr(importlib.import_module(module), name).from_saved_fields(fields)
    return built[result]


def _generator(state: dict[str, Any]) -> np.random.Generator:
    random = np.random
    kinds = (random.PCG64, random.PCG64DXSM, random.MT19937, random.Philox, random.SFC64)
    if not (kind := {kind.__name__: kind for kind in kinds}.get(state["bit_generator"])):
        raise _UnknownError(f"random generator {state['bit_generator']!r}")
    bits: Any = kind()
    bits.state = state
    return np.random.Generator(bits)


def _sparse(data: Any, indices: Any, indptr: Any, shape: tuple[int, int]) -> Any:
    from scipy import sparse

    matrix = sparse.csr_array((data, indices, indptr), shape=shape)
    matrix.check_format(full_check=True)  # Kernels index with these unchecked.
    return matrix
