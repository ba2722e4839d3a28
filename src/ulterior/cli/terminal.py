"""What commands print: results on standard output; progress and errors on standard error."""

import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import is_dataclass
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ulterior.cli.options import Json, Out
from ulterior.core.cluster.parts import machines
from ulterior.core.errors import InputError
from ulterior.core.files import check_writable
from ulterior.core.progress import Progress, watching
from ulterior.core.text import printable

if TYPE_CHECKING:
    from rich.status import Status


_QUIET_SECONDS = 1.5
_SECONDS_BETWEEN_LOG_LINES = 60.0


class _Display:
    """Shows nothing for a quick job, and then a live line on a terminal.

    A log keeps its lines, where a count so far would pass for a result. So it gets one only after
    a minute with no other output, and that says how long the job had run.
    """

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._began = self._due = time.monotonic()
        self._status: Status | None = None
        self.clear()

    def show(self, progress: Progress) -> None:
        if (now := time.monotonic()) < self._due:
            return
        share = "" if progress.fraction is None else f" {progress.fraction:.0%}"
        line = printable(f"{progress.task}{share}  {progress.detail}".rstrip())
        if not self._is_live:
            _remark(f"Still working after {(now - self._began) // 60:.0f} min: {line}")
            self._due = now + _SECONDS_BETWEEN_LOG_LINES
            return
        from rich.console import Console
        from rich.text import Text

        if self._status is None:
            self._status = Console(stderr=True).status("")
            self._status.start()
        self._status.update(Text(line))
        self._due = now + 0.1

    def clear(self) -> None:
        """Make way for other output, and then keep quiet for a while."""
        wait = _QUIET_SECONDS if self._is_live else _SECONDS_BETWEEN_LOG_LINES
        self._due = time.monotonic() + wait
        if self._status is not None:
            self._status.stop()
            self._status = None


_displays: list[_Display] = []


@contextmanager
def showing_progress() -> Iterator[None]:
    """Display the progress of whatever runs in this block."""
    _displays.append(display := _Display())
    try:
        with watching(display.show):
            yield
    finally:
        _displays.pop().clear()


def print_text(text: str) -> None:
    """Print to standard output, as plain text: a label is never read as markup."""
    _print("\n".join(map(printable, text.split("\n"))))


def print_json(content: Mapping[str, Any]) -> None:
    """Print one strict JSON object, in which NaN and the infinities are null."""
    indent = 2 if sys.stdout.isatty() else None  # Indenting is several times slower.
    _print(json.dumps(_plain(content), indent=indent, allow_nan=False))


def _print(text: str) -> None:
    for display in _displays:
        display.clear()
    try:
        _write(text, sys.stdout)
    except BrokenPipeError:
        pass  # The reader has seen enough, as with `| head`. The command still writes its files.
    except OSError as error:
        raise InputError(f"Cannot print the result: {error.strerror}.") from error


def print_error(message: str) -> None:
    _remark(f"ulterior: {printable(message)}")


def _remark(line: str) -> None:
    with suppress(OSError):  # No work is given up because nobody is watching.
        _write(line, sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Or what is left in the buffer would fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise


def check_out(out: Path | None, *inputs: Path | None) -> None:
    """Raise before any work if `out` could not be written, or would overwrite an input."""
    if out is None:
        return
    check_writable(out)
    files = [path for path in inputs if path] if out.exists() else []
    for folder in list(filter(Path.is_dir, files)):  # A GMNS or a Parquet data set.
        files += [*folder.glob("*.csv"), *folder.rglob("*.parquet")]
    if any(path.exists() and out.samefile(path) for path in files):
        raise InputError(f"{out} is one of the inputs, and would be lost. Choose another name.")


def delivering(command: Callable[..., Any]) -> Callable[..., None]:
    """Give a command that returns a result the options --json and --out, and `deliver` that.

    Before any work, --out is checked against every file that the command was given, and any
    cluster that --ray names must answer.
    """

    def run(*arguments: Any, json: Json = False, out: Out = None, **options: Any) -> None:
        given = [*arguments, *options.values()]
        given += [field for each in given if is_dataclass(each) for field in vars(each).values()]
        check_out(out, *(each for each in given if isinstance(each, Path)))
        machines(options.get("ray"))
        deliver(command(*arguments, **options), json, out)

    own, added = signature(command).parameters, signature(run).parameters
    vars(run)["__signature__"] = Signature([*own.values(), added["json"], added["out"]])
    return wraps(command)(run)


def deliver(result: Any, as_json: bool, out: Path | None) -> None:
    """Save a result if the user asked for that, and then print its `summary()` or `as_json()`."""
    try:
        if out is not None:
            result.save(out)
    finally:  # So that a full disk does not lose a long computation.
        if as_json:
            print_json(result.as_json())
        else:
            print_text(result.summary())


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist())
