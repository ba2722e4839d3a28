"""Checks on the files that a command is to write, where it has several kinds."""

from collections.abc import Sequence
from pathlib import Path

from ulterior.cli.terminal import check_out
from ulterior.core.errors import InputError
from ulterior.core.formats import format_to_write


def is_map(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".geojson", ".json")


def check_outputs(
    inputs: Sequence[Path | None],
    map_or_table: Path | None = None,
    tables: Sequence[Path | None] = (),
    saved: Path | None = None,
    picture: Path | None = None,
) -> None:
    """Raise before any work unless every output can be written."""
    taken = set()
    for out in filter(None, (map_or_table, *tables, saved, picture)):
        check_out(out, *inputs)
        if out.resolve() in taken:
            raise InputError(f"{out} is named for two outputs. Give each its own file.")
        taken.add(out.resolve())
        if out is picture:
            if out.suffix.lower() not in (".png", ".svg", ".pdf"):
                raise InputError(f"--plot {out}: give a .png, .svg or .pdf file.")
        elif out is map_or_table and out.suffix.lower() in (".shp", ".gpkg", ".fgb", ".kml"):
            raise InputError(
                f"Cannot write {out}. End the name with .geojson, for a layer that any GIS opens; "
                "or with .csv or .parquet, for a table to join on link_id."
            )
        elif not (is_map(out) or out is saved):
            format_to_write(out)
    if (wrong := next(filter(is_map, tables), None)) is not None:
        raise InputError(
            f"{wrong}: this result is a table and no map. Name a .csv or .parquet file."
        )
