"""Reads what a route model is asked about: demand, possible destinations, changed attributes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError
from ulterior.core.types import Floats
from ulterior.io.records import Records
from ulterior.io.route_networks import read_attributes
from ulterior.io.route_tntp import is_tntp, read_tntp_demand
from ulterior.io.sources import TableSource
from ulterior.io.tables import Table
from ulterior.routes.network import Network, Place, is_blank
from ulterior.routes.results import Demand

_PLACES: tuple[Place, ...] = "link", "node"


def read_demand(
    source: TableSource,
    network: Network,
    *,
    places: Place | None = None,
    columns: Mapping[str, str] | None = None,
) -> Demand:
    """Read a table of origin, destination and an optional demand; or a .tntp file of trips.

    Where the labels could be those of links or of nodes, say which: by `places`, or by headers
    such as origin_node and destination_link.
    """
    source = read_tntp_demand(Path(source)) if is_tntp(source) else source
    table = Table(source, "demand", columns=columns)
    kinds, labels, demands = _read_places(
        table, network, ["origin", "destination"], "demand", places
    )
    return Demand((kinds[0], kinds[1]), labels[0], labels[1], demands)


def read_destinations(
    source: TableSource,
    network: Network,
    *,
    places: Place | None = None,
    columns: Mapping[str, str] | None = None,
) -> tuple[Place, NDArray[Any], Floats]:
    """Read a table of destination and an optional prior; return their kind, labels and priors."""
    table = Table(source, "destinations", columns=columns)
    (kind,), (labels,), priors = _read_places(table, network, ["destination"], "prior", places)
    return kind, labels, priors


def read_changes(
    source: TableSource, network: Network, *, columns: Mapping[str, str] | None = None
) -> dict[str, dict[Any, Any]]:
    """Read new values for `RouteModel.changed`. A blank cell changes nothing.

    The table has link_id, or from_link and to_link, and then a column for each attribute.
    """
    table = Table(source, "changes", columns=columns)
    keys = ["from_link", "to_link"] if table.has("from_link") else ["link_id"]
    read = table.read(keys)
    links = [read.indices(key, network.links, "the links") for key in keys]
    read.distinct_order(links[0] * np.int64(len(network.links)) + links[-1], "change")
    if not (names := table.others(*keys)):
        raise InputError(f"{table.name} changes nothing; add a column for an attribute.")
    attributes, faults = read_attributes(table, names)
    if faults:
        raise InputError(next(iter(faults.values())))
    changes = {}
    for name, values in attributes.items():
        filled = ~is_blank(values)
        labels = [network.links.values[column[filled]].tolist() for column in links]
        changed = labels[0] if len(keys) == 1 else zip(*labels, strict=True)
        changes[name] = dict(zip(changed, values[filled].tolist(), strict=True))
    return changes


def _read_places(
    table: Table, network: Network, names: Sequence[str], amount: str, places: Place | None
) -> tuple[list[Place], list[NDArray[Any]], Floats]:
    """Return what each column of `names` holds, its labels, and the column `amount`."""
    if places is not None:
        check_choice("places", places, _PLACES)
    stated = [next((p for p in _PLACES if table.has(f"{name}_{p}")), None) for name in names]
    headers = [f"{name}_{kind}" if kind else name for name, kind in zip(names, stated, strict=True)]
    read = table.read(headers, [amount] * table.has(amount))
    if not table.has(amount) and (others := table.others(*headers)):
        raise InputError(
            f"{table.name} has no column {amount!r}. If that is {others[0]!r}, say so: "
            f"--column {amount}={others[0]}. To count each row as 1, remove the other columns."
        )
    unstated = [header for header, kind in zip(headers, stated, strict=True) if kind is None]
    kinds = [kind or places or _only_place(read, network, unstated) for kind in stated]
    labels = []
    for header, kind in zip(headers, kinds, strict=True):
        known = network.labels(kind)
        labels.append(known.values[read.indices(header, known, f"the {kind}s")])
    return kinds, labels, read.not_negative(amount) if table.has(amount) else np.ones(read.n_rows)


def _only_place(read: Records, network: Network, headers: Sequence[str]) -> Place:
    """Return whether these columns name links or nodes, unless they could name either."""
    if network.nodes is None:
        return "link"
    not_links, not_nodes = (
        sum(np.sum(known.find(read.labels[header].labels.values) < 0) for header in headers)
        for known in (network.links, network.nodes)
    )
    if not_links == not_nodes == 0:
        raise InputError(
            f"{read.table.name}: the labels under {headers[0]} could be links or nodes. Call the "
            f"column {headers[0]}_link or {headers[0]}_node, or give --places (places= in Python)."
        )
    return "link" if not_links <= not_nodes else "node"
