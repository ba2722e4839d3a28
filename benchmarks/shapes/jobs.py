"""Times each job on one shape: `python -m benchmarks.shapes.jobs SHAPE SIZE`. Prints JSON."""

import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import ulterior as ul
from benchmarks.harness import best_time
from benchmarks.shapes import models
from ulterior.cli.app import app


def run(shape: models.Shape, folder: Path) -> dict[str, float]:
    times, mdp = {}, shape.mdp

    def timed(name: str, job: Callable[[], Any]) -> Any:
        times[name], result = best_time(job, 1, warm=False)
        print(f"{name} {times[name]:.2f}", end="; ", file=sys.stderr, flush=True)
        return result

    def command(*arguments: Any) -> None:
        with (folder / "printed").open("w") as printed, redirect_stdout(printed):
            timed(f"ulterior {arguments[0]}", lambda: app(list(map(str, arguments))))

    timed("solve", lambda: ul.solve(mdp))
    timed("policy_iteration", lambda: ul.policy_iteration(mdp))
    policy = timed("soft_value_iteration", lambda: ul.soft_value_iteration(mdp)).policy
    timed("evaluate_policy", lambda: ul.evaluate_policy(mdp, policy))
    timed("occupancy", lambda: ul.occupancy(mdp, policy))
    shown = timed(
        "simulate", lambda: ul.simulate(mdp, policy, shape.episodes, steps=shape.steps, seed=0)
    )
    fit = timed("maxent_irl", lambda: ul.maxent_irl(mdp, shape.features, shown))
    timed("matching", lambda: ul.maxent_irl(mdp, shape.features, shown, estimator="matching"))
    timed("check", lambda: ul.analyse.check(fit, shown))
    timed("feature_counts", lambda: ul.analyse.feature_counts(fit))
    timed("what_if", lambda: ul.analyse.what_if(fit, scale={"x0": 2}))
    timed("behavior_cloning", lambda: ul.behavior_cloning(shown, seed=0))
    steps, moves, features, saved = (folder / name for name in ("s.csv", "t.csv", "f.csv", "fit"))
    timed("write_steps", lambda: ul.io.write_steps(shown, mdp, steps))
    timed("write_transitions", lambda: ul.io.write_transitions(mdp, moves))
    timed("write_features", lambda: ul.io.write_features(fit.features, features))
    timing = ["--discount", mdp.discount, *["--horizon", mdp.horizon] * bool(mdp.horizon)]
    command("solve", moves, *timing, "--json")
    command("fit", steps, "--transitions", moves, "--features", features, *timing, "--out", saved)
    command("report", saved, "--out", folder / "page.html")
    return times


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as name:
        for warm_up in (models.tiny(1), models.tiny(100)):
            for timing in ({}, {"horizon": 10}):
                with Path(name, "quiet").open("w") as quiet, redirect_stderr(quiet):
                    run(warm_up._replace(mdp=warm_up.mdp.replace(**timing)), Path(name))
        print(json.dumps(run(getattr(models, sys.argv[1])(int(sys.argv[2])), Path(name))))
