"""Trips in a Parquet data set, which each worker reads for itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from ulterior.core.errors import InputError
from ulterior.core.files import FilePath
from ulterior.io.routes.trip_lists import layout_of
from ulterior.io.routes.trips import read_trips, reading_of
from ulterior.io.tables.renames import shared_columns
from ulterior.io.tables.sources import RowRange, is_parquet, is_path, sampled_values
from ulterior.io.tables.table import Table
from ulterior.routes.network import Network, Place
from ulterior.routes.shards import Loader
from ulterior.routes.trips import Trips, reads_sampling_weights


@dataclass(frozen=True)
class TripFiles:
    """A data set of which only the header has been read; see `open_trips`."""

    path: Path
    network: Network
    given_as: Place
    reading: dict[str, Any]
    id_column: str
    groups: Sequence[str] = ()

    @property
    def sampled(self) -> bool:
        return reads_sampling_weights(self.reading)

    def loaders(self, count: int) -> list[Loader]:
        """Return a shard for each of at most `count` ranges of trip ids, of about equal size.

        A range holds whole trips however the files are cut, and where the rows are in order of
        trip, Parquet's statistics let a worker pass over the others unread.
        """
        ids = sampled_values(self.path, self.id_column) if count > 1 else []
        cuts = {ids[len(ids) * part // count] for part in range(1, count) if ids} - set(ids[:1])
        options: dict[str, Any] = self.reading | {"groups": self.groups}
        return [
            partial(_read_part, RowRange(self.path, self.id_column, *ends), **options)
            for ends in pairwise([None, *sorted(cuts), None])
        ]


def _read_part(rows: RowRange, network: Network, **options: Any) -> Trips:
    with shared_columns({}):  # The mapping, which may be for the network too, has been checked.
        return read_trips(rows, network, **options)


def open_trips(
    path: FilePath,
    network: Network,
    *,
    columns: Mapping[str, str] | None = None,
    drop_broken: bool = False,
    parallel: str | None = None,
    frequency_weights: str | None = None,
    sampling_weights: str | None = None,
    weight: str | None = None,
    groups: Sequence[str] = (),
) -> TripFiles:
    """Return trips for `routes.fit` that this process need never hold.

    The options are as for `read_trips`. Name among the `groups` any column to cluster by.

    Args:
        path: A Parquet file or a folder of them, which every machine can see at this same path.
    """
    if not is_path(path) or not is_parquet(path):
        raise InputError("Workers read their own trips only from a Parquet file or folder.")
    table = Table(path, "trips", ["trip_id"], columns)
    reading = reading_of(
        columns, drop_broken, parallel, frequency_weights, sampling_weights, weight
    )
    id_column, given_as = table.header("trip_id"), layout_of(table, network).given_as
    return TripFiles(Path(path).absolute(), network, given_as, reading, id_column, groups)
