"""The commands that turn any saved result into a table, a picture or a page."""

from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from cyclopts import Parameter

import ulterior as ul
from ulterior.cli.options import NewOptions, Renames, held_out_like
from ulterior.cli.terminal import check_out, print_text
from ulterior.core.checks import check_choice
from ulterior.core.errors import InputError

Saved: TypeAlias = Annotated[Path, Parameter(help="A file from any command's `--out`.")]
Kind: TypeAlias = Literal[
    "weights",
    "tastes",
    "drift",
    "rates",
    "reward",
    "value",
    "flows",
    "selected",
    "traces",
    "convergence",
    "learning",
    "regret",
    "discount",
    "visits",
    "shares",
    "curves",
    "elasticities",
]
Grid: TypeAlias = Annotated[
    str | None, Parameter(help="ROWSxCOLUMNS, if the states form a grid, row by row: 32x32.")
]


def report(
    file: Saved,
    /,
    *,
    out: Path,
    held_out: Path | None = None,
    features: NewOptions = None,
    grid: Grid = None,
    columns: Renames = (),
) -> None:
    """Write one self-contained page: the finding and its picture, then the checks and the caveats.

    Args:
        out: The page, an .html file.
        held_out: Steps or trips to check a fit on. By default a small fit is cross-validated.
    """
    check_out(out, file, held_out, features)
    result = ul.load(file)
    data = held_out_like(result, held_out, columns, features)
    ul.report.write_page(result, out, held_out=data, shape=_shape(grid))
    print_text(f"Wrote {out}.")


def plot(
    file: Saved,
    /,
    *,
    out: Path,
    kind: Kind | None = None,
    grid: Grid = None,
    action: str | None = None,
    along: str | None = None,
) -> None:
    """Draw one picture of a saved result.

    Args:
        out: A .png, .svg or .pdf file.
        kind: By default, the most telling for this result.
        action: Whose rates to draw. By default, the rarest.
        along: The variable of a panel to draw them along. By default, the most telling.
    """
    check_out(out, file)
    ul.report.save_plot(ul.load(file), out, kind, shape=_shape(grid), action=action, along=along)
    print_text(f"Wrote {out}.")


def export(
    file: Saved,
    /,
    *,
    out: Path | None = None,
    part: Literal["places", "membership", "people", "curve", "evaluation"] | None = None,
    digits: int = 6,
) -> None:
    """Write a saved result's table, or show its summary again.

    Args:
        out: A .csv, .parquet, .md or .tex file.
        part: A further table: a what-if's places, classes' membership, people's own weights, a
            drift's curve, or a policy's evaluation.
        digits: Significant figures, in Markdown and LaTeX.
    """
    from ulterior.core.exports import Exportable
    from ulterior.core.files import replacing

    check_out(out, file)
    saved = ul.load(file)
    if not isinstance(result := getattr(saved, part, None) if part else saved, Exportable):
        raise InputError(f"{file} holds a {type(saved).__name__}, which has no {part or 'table'}.")
    if out is None:
        print_text(result.summary())
        return
    check_choice(
        "The table's suffix", suffix := out.suffix.lower(), (".csv", ".parquet", ".md", ".tex")
    )
    if suffix in (".md", ".tex"):
        written = result.to_markdown(digits) if suffix == ".md" else result.to_latex(digits)
        with replacing(out) as draft:
            draft.write_text(written, encoding="utf-8")
    else:
        result.to_csv(out)
    print_text(f"Wrote {out}.")


def _shape(grid: str | None) -> tuple[int, int] | None:
    if grid is None:
        return None
    rows, _, columns = grid.lower().partition("x")
    if not (rows.isdecimal() and columns.isdecimal()):
        raise InputError(f"--grid {grid}: write it as ROWSxCOLUMNS, such as 32x32.")
    return int(rows), int(columns)
