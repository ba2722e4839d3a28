"""`ulterior demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulterior.cli import options
from ulterior.cli import terminal as display
from ulterior.core import text
from ulterior.core.errors import InputError

if TYPE_CHECKING:
    from ulterior.estimate.linear_fit import LinearFit

_MARKER = "README.txt"
_ABOUT = "Simulated data, written by `ulterior demo`, which overwrites it each time it runs.\n"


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

    say("Simulated owners keep or renew a machine each month. What do they take each to cost?\n")
    from ulterior.cli.demo_data import DISCOUNT, GOAL, demo_panel, demo_park, demo_routes

    owners = demo_panel(park, seed)
    owners[0].save(park / "machines.fit")
    say(
        _comparison(*owners),
        "That took one raw table and a model file. To fit it yourself:",
        f"  ulterior fit {park / 'machines.csv'} --model {park / 'machines.toml'}",
        "Simulated walkers cross a park to a cafe. What do their steps say they care about?\n",
    )
    walks = demo_park(park, seed)
    walks[0].save(park / "park.fit")
    tables = " ".join(f"--{name} {park / name}.csv" for name in ("transitions", "features"))
    say(
        _comparison(*walks),
        f"Their tables are in {park}. To fit them yourself:",
        f"  ulterior fit {park / 'steps.csv'} {tables} --discount {DISCOUNT} --terminal {GOAL}",
        "Simulated drivers cross a generated city, each to a destination of their own.\n"
        "(The first run compiles the code for routes, which takes about half a minute.)\n",
    )
    from ulterior.report.page import write_page

    trips = demo_routes(city, seed)
    trips[0].save(city / "city.fit")
    tables = " ".join(f"--{name} {city / name}.csv" for name in ("links", "nodes"))
    say(
        _comparison(*trips),
        f"Their tables are in {city}. Some carried GPS. To find their routes from that:",
        f"  ulterior routes match {city / 'traces.csv'} {tables} --out {city / 'matched.csv'}\n",
    )
    pages = {park / "machines.html": owners, park / "park.html": walks, city / "city.html": trips}
    for path, (fit, _) in pages.items():
        write_page(fit, path)
    say(f"Open the reports: {text.listing(pages)}")
    if json:
        others = {"panel": _findings(*owners), "routes": _findings(*trips)}
        display.print_json(_findings(*walks) | others | {"folder": str(folder)})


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


def _findings(fit: "LinearFit", true: dict[str, float]) -> dict[str, Any]:
    return fit.as_json() | {"true_weights": true}


def _comparison(fit: "LinearFit", true: dict[str, float]) -> str:
    rows = [
        [name, f"{true[name]:g}", f"{weight:.3f}", f"{low:.3f} to {high:.3f}"]
        for name, weight, (low, high) in zip(fit.names, fit.weights, fit.intervals(), strict=True)
    ]
    return text.aligned(["feature", "true", "recovered", "95% interval"], rows)
