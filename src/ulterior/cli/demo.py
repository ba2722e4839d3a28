"""`ulterior demo`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ulterior.cli import options
from ulterior.cli import terminal as display
from ulterior.core import text
from ulterior.core.errors import InputError
from ulterior.core.resources import not_collecting

if TYPE_CHECKING:
    from ulterior.estimate.linear_fit import LinearFit

_MARKER = "README.txt"
_ABOUT = "Simulated data, written by `ulterior demo`, which overwrites it each time it runs.\n"


@not_collecting()
def demo(
    *, folder: Path = Path("ulterior-demo"), seed: options.Seed = 0, json: options.Json = False
) -> None:
    """Simulate three kinds of expert, write their tables, and recover their rewards from them.

    Args:
        folder: Where to write the tables and the results.
    """
    park, city = _claimed(folder), folder / "city"

    def say(*parts: str) -> None:
        if not json:
            display.print_text("\n\n".join(parts))

    from ulterior.core.cluster.processes import aside

    with aside(partial(_drivers, city, seed)) as drivers:
        say(
            "Simulated owners keep or renew a machine each month. What do they take each to cost?\n"
        )
        from ulterior.cli.demo_data import DISCOUNT, GOAL, demo_panel, demo_park
        from ulterior.routes.engine import ordering, search

        ordering.rehearse()  # On a first run, these even out the two processes' compiling.
        search.rehearse()
        owners = _Expert.saved(*demo_panel(park, seed), park / "machines")
        say(
            owners.comparison,
            "That took one raw table and a model file. To fit it yourself:",
            f"  ulterior fit {park / 'machines.csv'} --model {park / 'machines.toml'}",
            "Simulated walkers cross a park to a cafe. What do their steps say they care about?\n",
        )
        walks = _Expert.saved(*demo_park(park, seed), park / "park")
        tables = " ".join(f"--{name} {park / name}.csv" for name in ("transitions", "features"))
        say(
            walks.comparison,
            f"Their tables are in {park}. To fit them yourself:",
            f"  ulterior fit {park / 'steps.csv'} {tables} --discount {DISCOUNT} --terminal {GOAL}",
            "Simulated drivers cross a generated city, each to a destination of their own.\n",
        )
        trips = drivers()
    tables = " ".join(f"--{name} {city / name}.csv" for name in ("links", "nodes"))
    say(
        trips.comparison,
        f"Their tables are in {city}. Some carried GPS. To find their routes from that:",
        f"  ulterior routes match {city / 'traces.csv'} {tables} --out {city / 'matched.csv'}",
        f"Open the reports: {text.listing([owners.page, walks.page, trips.page])}",
    )
    if json:
        others = {"panel": owners.findings, "routes": trips.findings}
        display.print_json(walks.findings | others | {"folder": str(folder)})


class _Expert(NamedTuple):
    """What is shown of one expert's fit."""

    comparison: str
    findings: dict[str, Any]
    page: Path

    @classmethod
    def saved(cls, fit: "LinearFit", true: dict[str, float], stem: Path) -> "_Expert":
        """Save the fit and its report."""
        from ulterior.report.page import write_page

        fit.save(stem.with_suffix(".fit"))
        write_page(fit, page := stem.with_suffix(".html"))
        return cls(_comparison(fit, true), fit.as_json() | {"true_weights": true}, page)


@not_collecting()
def _drivers(folder: Path, seed: int) -> _Expert:
    from ulterior.cli.demo_data import demo_routes

    return _Expert.saved(*demo_routes(folder, seed), folder / "city")


def _claimed(folder: Path) -> Path:
    """Make the folder, unless it holds files that the demo might overwrite and did not write."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker = folder / _MARKER
        ours = marker.is_file() and marker.read_bytes() == _ABOUT.encode()
        if not ours and any(folder.iterdir()):
            raise InputError(f"{folder} holds other files. Give a new or empty --folder.")
        marker.write_bytes(_ABOUT.encode())
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
    return folder


def _comparison(fit: "LinearFit", true: dict[str, float]) -> str:
    rows = [
        [name, f"{true[name]:g}", f"{weight:.3f}", f"{low:.3f} to {high:.3f}"]
        for name, weight, (low, high) in zip(fit.names, fit.weights, fit.intervals(), strict=True)
    ]
    return text.aligned(["feature", "true", "recovered", "95% interval"], rows)
