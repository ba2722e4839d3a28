"""One saved bandit, used by several processes in turn."""

from collections.abc import Iterator
from contextlib import contextmanager

from ulterior.bandits.live import Bandit
from ulterior.core.archive import load
from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.core.revisions import locked


@contextmanager
def updating(path: FilePath) -> Iterator[Bandit]:
    """Yield the bandit in `path`, and save it when the block ends. Other processes wait their turn.

    If the block raises an error, the file stays as it was.
    """
    with locked(path):
        if not isinstance(bandit := load(path), Bandit):
            raise InputError(f"{path} holds a {type(bandit).__name__}, not a bandit.")
        yield bandit
        bandit.save(path)
