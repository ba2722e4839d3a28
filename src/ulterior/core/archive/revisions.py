"""Keeps processes that load, change and save one file from undoing each other's work."""

import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeAlias

from ulterior.core.errors import InputError
from ulterior.core.files import FilePath, check_writable

Revision: TypeAlias = tuple[int, ...]
"""The checksums of a saved file's parts. Unlike its date, they change only with its content."""


def revision_in(archive: zipfile.ZipFile) -> Revision:
    return tuple(member.CRC for member in archive.infolist())


def revision_at(path: FilePath) -> Revision | None:
    """Return the revision that `path` holds now, or None if there is no such file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return revision_in(archive)
    except FileNotFoundError:
        return None
    except (OSError, zipfile.BadZipFile):
        return ()


@contextmanager
def locked(path: FilePath) -> Iterator[None]:
    """Wait until no other process or thread holds `path`, and hold it. A thread may nest this."""
    from filelock import FileLock

    check_writable(path)
    target = Path(path).resolve()
    # The file itself is replaced by each save, so the lock is an empty one beside it.
    lock = FileLock(target.with_name(f".{target.name}.lock"), mode=0o666, is_singleton=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except OSError as error:
            raise InputError(f"Cannot lock {path}: {error.strerror or error}.") from error
        yield
