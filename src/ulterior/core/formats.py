"""Tells what kind of file a table is in, and names the kinds that are not read."""

from pathlib import Path
from typing import Literal, TypeAlias

from ulterior.core.errors import InputError

Format: TypeAlias = Literal[
    "csv", "parquet", "feather", "workbook", "dta", "sav", "por", "sas7bdat", "xport"
]

_READ: dict[Format, str] = {
    "parquet": ".parquet .pq",
    "feather": ".feather .arrow .ipc .arrows",
    "workbook": ".xlsx .xlsm .xlsb .xls .ods",
    "dta": ".dta",
    "sav": ".sav .zsav",
    "por": ".por",
    "sas7bdat": ".sas7bdat",
    "xport": ".xpt",
}
# What else people hold, with its suffixes and the bytes that it begins with.
_OTHERS: dict[str, tuple[str, tuple[bytes, ...]]] = {
    "a JSON file": (
        ".json .jsonl .ndjson .geojson",
        (b'{"', b"[{", b"{\n", b"[\n", b"{\r", b"[\r"),
    ),
    "an XML or HTML file": (
        ".xml .html .htm .graphml .osm .gpx .kml",
        (b"<?xml", b"<!DOCTYPE", b"<html"),
    ),
    "a Python pickle": (".pkl .pickle", (b"\x80\x03", b"\x80\x04", b"\x80\x05")),
    "a NumPy file": (".npy .npz", (b"\x93NUMPY",)),
    "an HDF5 or NetCDF file": (".h5 .hdf5 .hdf .nc .omx", (b"\x89HDF",)),
    "an R data file": (".rds .rda .rdata", ()),
    "a MATLAB file": (".mat", (b"MATLAB ",)),
    "a database": (".db .sqlite .sqlite3 .duckdb .mdb .accdb", (b"SQLite format",)),
    "a shapefile or another GIS file": (".shp .shx .dbf .gpkg .pbf .fgb", ()),
    "an ORC or Avro file": (".orc .avro", (b"Obj\x01",)),
    "an Apple Numbers file": (".numbers", ()),
    "a PDF or Word document": (".pdf .doc .docx", (b"%PDF",)),
    "a result that ulterior saved": (".ul", ()),
    "a TNTP file of another kind": (".tntp", ()),
    "a zip archive, or a workbook without its suffix": (".zip", (b"PK\x03\x04",)),
    "an Excel 97 workbook without its suffix": ("", (b"\xd0\xcf\x11\xe0",)),
    "a compressed archive": (".bz2 .xz .7z .rar .tar .tgz", (b"BZh9", b"\xfd7zXZ", b"7z\xbc\xaf")),
}
COMPRESSED = (".gz", ".zst")
ARROW_STREAM = b"\xff\xff\xff\xff"


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix in COMPRESSED else path).suffix.lower()


def format_to_write(path: Path) -> Literal["parquet", "csv", "tsv"]:
    """Return how to write a table under this name, unless the name promises another format."""
    if path.suffix.lower() in _READ["parquet"].split():
        return "parquet"
    taken = " ".join([*_READ.values(), *(suffixes for suffixes, _ in _OTHERS.values())])
    if (suffix := _suffix(path)) in taken.split():
        raise InputError(
            f"Cannot write {path}: a table is not written as {suffix}. End the name with .parquet, "
            "or with .csv, which spreadsheets and statistics packages open."
        )
    return "tsv" if suffix == ".tsv" else "csv"


def format_of(path: Path) -> Format:
    """Return how to read a file or folder, or raise an error that says what it is instead."""
    if path.is_dir():
        return "parquet"
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith((b"PAR1\x15", b"ARROW1\0", ARROW_STREAM)):
        return "parquet" if start.startswith(b"PAR1") else "feather"
    is_packed, suffix = path.suffix in COMPRESSED, _suffix(path)
    for kind, suffixes in _READ.items():
        if suffix in suffixes.split():
            if is_packed:
                raise InputError(f"{path} is a compressed {suffix} file; unpack it first.")
            return kind
    named = [what for what, (suffixes, _) in _OTHERS.items() if suffix in suffixes.split()]
    named += [what for what, (_, starts) in _OTHERS.items() if start.startswith(starts)]
    if start.startswith(b"\x1f\x8b") and not is_packed and not named:
        raise InputError(f"{path} is compressed by gzip; end its name with .gz, or unpack it.")
    if b"\0" in start and not is_packed:
        named += ["not UTF-8 text: it holds NUL bytes, as UTF-16 and binary files do"]
    if named:
        raise InputError(
            f"{path} is {named[0]}. Save the table as CSV (UTF-8), Parquet, Feather or a workbook, "
            "or as a Stata, SPSS or SAS file; or in Python, pass it as a data frame."
        )
    return "csv"
