"""Writes a file so that it is either whole or untouched, and by one process at a time."""

import os
import platform
import re
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias

from ulterior.core.errors import InputError

FilePath: TypeAlias = str | os.PathLike[str]

_PROCESS_IDS, _BOOT = Path("/proc/self/ns/pid"), Path("/proc/sys/kernel/random/boot_id")


def check_writable(path: FilePath) -> None:
    """Raise now, before any long work, if `path` could not be written afterwards."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {Path(path).parent} does not exist.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is read-only.")


@contextmanager
def replacing(path: FilePath) -> Iterator[Path]:
    """Yield a draft file to write, which takes the place of `path` if the block succeeds."""
    check_writable(path)
    target = Path(path).resolve()
    _remove_orphans(target.parent)
    draft = target.with_name(f"{_prefix()}{os.getpid()}-{secrets.token_hex(4)}{target.suffix}")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        draft.unlink(missing_ok=True)


def _prefix() -> str:
    """Return how drafts begin among the processes that are sure to see each other's ids.

    Machines that share a folder may share a name too, and a cluster may hide other users' jobs.
    """
    place = f"{platform.node()} {getattr(os, 'getuid', int)()}"
    with suppress(OSError):
        place += f" {_PROCESS_IDS.stat().st_ino} {_BOOT.read_text('ascii')}"
    return f".draft-{zlib.crc32(place.encode()):08x}-"


@cache  # Once will do, and a folder may hold many files.
def _remove_orphans(folder: Path) -> None:
    """Remove the drafts of processes that were killed."""
    import psutil

    named = re.compile(rf"{re.escape(_prefix())}([0-9]{{1,9}})-[0-9a-f]{{8}}(\.[^.]*)?")
    with suppress(OSError):
        for path in folder.glob(".draft-*"):
            if (found := named.fullmatch(path.name)) and not psutil.pid_exists(int(found[1])):
                with suppress(OSError):  # Another process may be removing it too.
                    path.unlink()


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
