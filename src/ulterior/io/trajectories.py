"""An expert's episodes, from a table, a Minari data set, imitation's files or a saved result."""

import json
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.archive.file import load
from ulterior.core.checks import as_list
from ulterior.core.errors import InputError, UlteriorWarning
from ulterior.core.text import listing, name_key
from ulterior.core.types import Bools, Floats, Ints
from ulterior.imitate.sampled.trajectories import Trajectories, from_minari, from_rollouts
from ulterior.io.examples import expanded, is_minari, open_minari
from ulterior.io.steps.timeline import timeline_of
from ulterior.io.tables.frames import pyarrow_for
from ulterior.io.tables.records import Records
from ulterior.io.tables.sources import TableSource, has_suffix, is_path, reading
from ulterior.io.tables.table import Table

# Headers in the form of `name_key`.
_ACTION = re.compile(r"action.*|acts?\W?\d*\W?")
_UNREAD = re.compile(r"(rew|reward|return|info|remark|note|comment)s?")
_ENDING = re.compile(
    r"(is)?(terminated|truncated|(termination|truncation|terminal|timeout|done)s?)"
)
_NUMBERED = re.compile(r"(\D*)(\d+)\W?")


def read_trajectories(
    source: TableSource,
    observations: Sequence[str] = (),
    actions: Sequence[str] = (),
    *,
    columns: Mapping[str, str] | None = None,
) -> Trajectories:
    """Read an expert's episodes, with or without actions. Rewards are never read.

    Args:
        source: A table or a data frame with a row for each step; a Minari data set, its id or its
            folder; imitation's `.npz` file or folder; or saved `Episodes` or `Trajectories`.
        observations: A table's columns, in the environment's order; "x*" stands for all that begin
            so. By default, every column that has no other use.
        actions: The columns of the action. By default, those whose names begin with `action`.
        columns: Your own names for `episode`, `step`, `action`, `reward`, `terminated` and
            `truncated`. With {"action": ""}, the actions are left out.

    Example:
        >>> read_trajectories({"step": [0, 1, 2], "x": [0.5, 0.7, 0.8], "action": [1, 0, None]})
        Trajectories(1 episode, 2 steps)
    """
    if (reader := _reader_for(source)) is None:
        seen, taken = as_list(observations), as_list(actions)
        plain = [name for name in (*seen, *taken) if "*" not in name]
        return _from_table(Table(source, "trajectories", plain, columns), seen, taken)
    if observations or actions or columns:
        raise InputError(f"{source} is no table, and has no columns to choose. Leave those out.")
    try:
        return reader()
    except InputError as error:
        raise error if str(source) in str(error) else InputError(f"{source}: {error}") from None


def is_table(source: TableSource) -> bool:
    """Return whether `read_trajectories` would read this as a table."""
    return _reader_for(source) is None


def _reader_for(source: Any) -> Callable[[], Trajectories] | None:
    """Return the function that reads anything but a table."""
    if hasattr(source, "iterate_episodes"):
        return partial(from_minari, source)
    if not is_path(source):
        return None
    if is_minari(path := Path(source)):
        return lambda: from_minari(open_minari(path.as_posix()))
    if (path / "state.json").is_file():
        return partial(_from_hugging_face, path)
    if _is_pickle(path):
        raise InputError(
            f"{path} is a Python pickle, which is never opened: it could run any code. If you "
            "trust it, load it yourself, and save imitate.Trajectories.of(loaded, *spaces)."
        )
    members = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    if "ulterior.json" in members:
        return partial(_from_saved, path)
    return partial(_from_npz, path) if has_suffix(path, ".npz") or "obs.npy" in members else None


def _is_pickle(path: Path) -> bool:
    if not path.is_file():
        return False
    with reading(str(path)), path.open("rb") as file:
        return has_suffix(path, ".pkl") or file.read(1) == b"\x80"


def _from_saved(path: Path) -> Trajectories:
    if isinstance(saved := load(path), Trajectories):
        return saved
    if not hasattr(saved, "last_observations"):
        raise InputError(f"{path} holds a {type(saved).__name__}; give Episodes or Trajectories.")
    return from_rollouts(saved)


def _from_npz(path: Path) -> Trajectories:
    """imitation lays episodes end to end, and `indices` says at which action each later one starts.

    Its `infos` are pickled, and its `terminal` is true at a time limit too: neither is read.
    """
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            held = list(file)
            arrays = {name: file[name] for name in ("obs", "acts", "indices") if name in held}
    except (EOFError, OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds a pickled array, which is never opened: it could run any code. Save "
                "`obs` and `acts` as arrays of numbers."
            ) from error
        raise InputError(f"Cannot read {path} as a NumPy .npz file: {error}.") from error
    if not (seen := arrays.get("obs", np.zeros(()))).ndim:
        raise InputError(f"{path} has no array 'obs' of observations, only {listing(held, 12)}.")
    taken, starts = arrays.get("acts"), arrays.get("indices")
    if starts is None:
        if not set(held) <= {"obs", "acts", "rews", "infos"}:
            raise InputError(
                f"{path} has {listing(held, 12)}, but no 'indices' to say where episodes start. "
                "Save one episode as 'obs' and 'acts' alone, or in Python pass a list of episodes."
            )
        return Trajectories.from_episodes([(seen, taken)])
    if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
        raise InputError(f"{path}: 'indices' must list where each later episode starts.")
    starts = starts.astype(np.int64)
    n_steps = len(seen) - len(starts) - 1
    if (np.diff([0, *starts, n_steps]) < 0).any() or (
        taken is not None and taken.shape[:1] != (n_steps,)
    ):
        raise InputError(
            f"{path}: 'obs', 'acts' and 'indices' do not agree. Each episode has one more "
            "observation than actions, and 'indices' rises through the actions."
        )
    return Trajectories.from_episodes(
        zip(
            np.split(seen, starts + np.arange(len(starts)) + 1),
            [None] * (len(starts) + 1) if taken is None else np.split(taken, starts),
            strict=True,
        )
    )


def _from_hugging_face(folder: Path) -> Trajectories:
    """imitation's later format: Arrow streams with a row for each episode."""
    pa = pyarrow_for(f"{folder} is a Hugging Face data set")
    rows = []
    try:
        for part in json.loads((folder / "state.json").read_text("utf-8"))["_data_files"]:
            with pa.ipc.open_stream(folder / Path(part["filename"]).name) as stream:
                rows += stream.read_all().select(["obs", "acts"]).to_pylist()
    except (KeyError, OSError, TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {folder} as imitation's trajectories: {error}") from error
    return Trajectories.from_episodes((row["obs"], row["acts"]) for row in rows)


def _from_table(table: Table, seen: list[str], taken: list[str]) -> Trajectories:
    seen, taken, endings, ahead = _chosen_columns(table, seen, taken)
    labels, times = (["episode"] * table.has("episode"), ["step"] * table.has("step"))
    read = table.read(
        labels,
        [*seen, *taken, *endings, *ahead],
        times=times,
        within="episode" if labels else None,
        blank_ok=[*taken, *endings, *ahead],
    )
    # The timeline uses up the steps that it is given, and they may be observed as well.
    steps = replace(read, numbers={name: read.numbers[name] for name in times})
    time = timeline_of(steps, None, None, unordered=False, sequence=True)
    if not labels and len(time.offsets) > 2:
        raise InputError(
            f"{table.name} has several rows with one step, and no column 'episode'. Add one."
        )
    read = read.select(np.arange(read.n_rows)[time.order])
    rows, chosen, following = (_stacked(read, names) for names in (seen, taken, ahead))
    blank = np.asarray(np.isnan(chosen).any(axis=1))
    is_last = _last_rows(read, time.offsets, _flagged(read, endings), blank if taken else None)
    if (gaps := ~time.continues & ~is_last).any():
        raise read.fault(
            gaps.argmax(),
            "the step after this one is missing. Add it, make the later rows an episode of their "
            "own, or if none is missing number the steps one by one.",
        )
    if (wrong := blank & ~(is_last & np.isnan(chosen).all(axis=1))).any():
        raise read.fault(wrong.argmax(), "the action is blank. Only a last row may have none.")
    arrives = is_last & ~blank & _leads_on(read, rows, following, is_last)
    lasts = np.flatnonzero(is_last)
    firsts = np.append(0, lasts[:-1] + 1)
    if len(alone := lasts[(firsts == lasts) & ~arrives[lasts]]):
        raise read.fault(alone[0], "this episode has one row, and a step takes two. Leave it out.")
    chosen[blank] = 0  # These are dropped, as last actions.
    actions = _as_actions(chosen)
    pairs = (
        (
            np.vstack([rows[first:stop], following[stop - 1]]) if onward else rows[first:stop],
            actions[first:stop] if taken else None,
        )
        for first, stop, onward in zip(firsts, lasts + 1, arrives[lasts], strict=True)
    )
    terminated, flags = None, [table.header("terminated")] if table.has("terminated") else []
    if not np.isnan(_stacked(read, flags)).all():  # A column of blanks says nothing.
        terminated = np.logical_or.reduceat(_flagged(read, flags), firsts)
        if taken and (terminated & ~blank[lasts] & ~arrives[lasts]).any():
            warnings.warn(
                f"{table.name} lacks the observation in which an episode ended, so the step into "
                "it is left out. If a goal lies there, add a last row with no action, or columns "
                f"such as 'next_{seen[0]}'.",
                UlteriorWarning,
                stacklevel=3,
            )
    return Trajectories.from_episodes(pairs, terminated=terminated, names=tuple(seen))


def _chosen_columns(table: Table, seen: list[str], taken: list[str]) -> tuple[list[str], ...]:
    """Return the headers of the observation, the action, the endings and the next observation."""

    def named(patterns: list[str], but: list[str]) -> list[str]:
        found = (_by_number(expanded(table, [pattern], but)) for pattern in patterns)
        return list(dict.fromkeys(name for names in found for name in names))

    def like(pattern: re.Pattern[str], *ours: str) -> list[str]:
        mapped = [table.header(name) for name in ours if table.has(name)]
        return [name for name in spare if name in mapped or pattern.fullmatch(name_key(name))]

    taken = named(taken, ["step"])
    seen = named(seen, ["step", *taken])
    if leaked := [name for name in seen if name in taken]:
        raise InputError(f"{leaked[0]!r} is the action, so it cannot be an observation as well.")
    for name in ("episode", "step"):
        table.require_if_plain(name, *seen, *taken)
    spare = table.others("episode", "step", *seen, *taken)
    endings, acted = like(_ENDING, "terminated", "truncated"), like(_ACTION, "action")
    if not (taken or table.is_denied("action")):
        taken = [table.header("action")] if table.has("action") else _by_number(acted)
    by_key = {name_key(name): name for name in spare}

    def next_of(name: str) -> str | None:
        return by_key.get(f"next{name_key(name)}") or by_key.get(f"{name_key(name)}next")

    if not seen:
        used = {*endings, *acted, *like(_UNREAD, "reward"), *map(next_of, spare)}
        if not (seen := _by_number([name for name in spare if name not in used])):
            raise InputError(f"{table.name} has no observations, only {listing(table.headers)}.")
    if words := [name for name in (*seen, *taken) if table.is_text(name)]:
        raise InputError(
            f"{table.name} has text in {words[0]!r}. Give the environment's numbers, or choose "
            "columns with --observations and --actions (observations= and actions= in Python)."
        )
    ahead = [following for name in seen if (following := next_of(name))]
    return seen, taken, endings, ahead if len(ahead) == len(seen) else []


def _by_number(names: list[str]) -> list[str]:
    """Return x0, x1, … x10 in that order, wherever the table has them. Others keep its order."""
    found = {name: match for name in names if (match := _NUMBERED.fullmatch(name))}
    if len(found) < len(names) or len({match[1] for match in found.values()}) > 1:
        return names
    return sorted(names, key=lambda name: int(found[name][2]))


def _stacked(read: Records, names: list[str]) -> Floats:
    return np.array([read.numbers[name] for name in names]).reshape(-1, read.n_rows).T


def _as_actions(rows: Floats) -> NDArray[Any]:
    """Return whole numbers as integers, and one column of them flat: they may be discrete."""
    is_whole = not (rows % 1).any() and (np.abs(rows) < 2**53).all()
    actions = rows.astype(np.int64) if is_whole else rows
    return actions[:, 0] if is_whole and rows.shape[1] == 1 else actions


def _flagged(read: Records, names: list[str]) -> Bools:
    """Return the rows in which any of these columns is true. A blank is false."""
    flags = np.nan_to_num(_stacked(read, names))
    for row, at in np.argwhere((flags != 0) & (flags != 1))[:1]:
        raise read.fault(row, f"{names[at]} is {flags[row, at]:g}; give true or false, or 1 or 0.")
    return np.asarray(flags.any(axis=1))


def _last_rows(read: Records, offsets: Ints, over: Bools, blank: Bools | None) -> Bools:
    """Return each episode's last row. Where the table names no episodes, its endings part them.

    An ending is flagged on the last row, or on the last decision before a row with no action.
    """
    is_last = np.zeros(read.n_rows, np.bool_)
    is_last[offsets[1:] - 1] = True
    before_arrival = over & np.append((is_last if blank is None else blank)[1:], False)
    if "episode" not in read.labels:
        is_last[1:] |= before_arrival[:-1]
        return np.asarray(is_last | (over & ~before_arrival))
    if (early := over & ~is_last & ~before_arrival).any():
        raise read.fault(early.argmax(), "the episode ends here, but has more rows. Relabel those.")
    return is_last


def _leads_on(read: Records, rows: Floats, following: Floats, is_last: Bools) -> Bools:
    """Return the rows that state their next observation, which any next row must bear out."""
    if not following.size:
        return np.zeros(read.n_rows, np.bool_)
    stated = ~np.isnan(following).any(axis=1)
    differs = ~np.isclose(following[:-1], rows[1:], atol=1e-6).all(axis=1)
    if (broken := differs & (stated & ~is_last)[:-1]).any():
        raise read.fault(
            broken.argmax(),
            "the next observation is not that of the next row. Add any missing step, or give the "
            "later rows an episode of their own.",
        )
    return np.asarray(stated)
