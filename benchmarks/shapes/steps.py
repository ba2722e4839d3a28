"""Every job that takes an MDP, or a fit to decisions in one."""

import numpy as np
from matplotlib.figure import Figure

import ulterior as ul
from benchmarks.shapes.clock import Clock
from benchmarks.shapes.models import Shape
from ulterior import analyse, io, learn, report


def every_job(timed: Clock, shape: Shape, *, with_refits: bool) -> None:
    mdp = shape.mdp
    policy = _planning(timed, mdp)
    shown = timed.needed(ul.simulate, mdp, policy, shape.episodes, steps=shape.steps, seed=0)
    halves = shown.episode_of % 2, ul.model.Labels(2)
    shown = shown.replace(groups={"half": halves})
    fit = timed.needed(ul.maxent_irl, mdp, shape.features, shown)
    timed(ul.maxent_irl, mdp, shape.features, shown, estimator="matching", note="matching")
    timed(analyse.check, fit, shown, note="held out")
    for question in (analyse.feature_counts, analyse.action_shares, analyse.choice_rates):
        timed(question, fit)
    if changed := timed(analyse.what_if, fit, scale={"x0": 2}):
        timed(report.plot_shares, changed, ax=Figure().add_subplot())
        timed(report.plot_visits, changed, (1, fit.mdp.n_states), ax=Figure().add_subplot())
    timed(analyse.ratios, fit, "x0")
    timed(ul.behavior_cloning, shown, seed=0)
    timed(fit.save, timed.folder / "saved")
    timed(ul.load, timed.folder / "saved")
    _tables(timed, fit)
    if with_refits:
        _refits(timed, fit)


def _planning(timed: Clock, mdp: ul.MDP) -> ul.Policy:
    timed(ul.solve, mdp)
    timed(ul.policy_iteration, mdp)
    timed(ul.value_iteration, mdp)
    timed(ul.plan.backward_induction, mdp.replace(horizon=mdp.horizon or 100))
    policy = timed.needed(ul.soft_value_iteration, mdp).policy
    timed(ul.evaluate_policy, mdp, policy)
    timed(ul.occupancy, mdp, policy)
    timed(learn.simulation_lemma, mdp, mdp.replace(pair_rewards=mdp.pair_rewards * 0.9), policy)
    return policy


def _tables(timed: Clock, fit: ul.imitate.MaxEntFit) -> None:
    mdp, shown = fit.mdp, fit.demonstrations
    steps, moves, table = (timed.folder / name for name in ("s.csv", "t.csv", "f.csv"))
    timed.needed(io.write_steps, shown, mdp, steps)
    timed.needed(io.write_transitions, mdp, moves)
    timed.needed(io.write_features, fit.features, table)
    timed(io.write_final_values, mdp, timed.folder / "v.csv")
    timing = ["--discount", mdp.discount, *["--horizon", mdp.horizon] * bool(mdp.horizon)]
    timed.command("solve", moves, *timing, "--json")
    tables, saved = ["--transitions", moves, "--features", table], timed.folder / "fit"
    timed.command("fit", steps, *tables, *timing, "--group", "half", "--out", saved, needed=True)
    timed.command("report", saved, "--out", timed.folder / "page.html")


def _refits(timed: Clock, fit: ul.imitate.MaxEntFit) -> None:
    """Jobs that cost many fits, and the readers and commands that only wrap what is timed above."""
    mdp, shown, folder, saved = fit.mdp, fit.demonstrations, timed.folder, timed.folder / "fit"
    steps, moves, table = (folder / name for name in ("s.csv", "t.csv", "f.csv"))
    timing = {"discount": mdp.discount, "horizon": mdp.horizon}
    timed(ul.read_mdp, moves, **timing)
    timed(ul.read_features, table, mdp)
    timed(ul.read_steps, steps, mdp)
    timed(io.read_like, fit, steps)
    timed(io.read_examples, steps)
    timed(ul.fit_tables, steps, transitions=moves, features=table, **timing)
    timed(analyse.check, fit, folds=2)
    timed(analyse.bootstrap, fit, 2)
    timed(analyse.by_group, fit, "half", "x0")
    timed(analyse.latent_classes, fit, vary="x0", starts=1)
    if spread := timed(analyse.random_weights, fit, "x0"):
        timed(report.plot_tastes, spread, ax=Figure().add_subplot())
    if drifting := timed(analyse.drift, fit, "x0"):
        timed(report.plot_drift, drifting, ax=Figure().add_subplot())
    profile = timed(analyse.profile_discount, fit)
    simpler = fit.refit(fixed={"x0": 0})
    simpler.save(folder / "simpler")
    timed(analyse.compare, [fit, simpler])
    timed(analyse.likelihood_ratio, fit, simpler)
    timed(ul.imitate.neural_irl, mdp, fit.features, shown, max_iterations=5, seed=0)
    timed(learn.train_exactly, mdp, max_iterations=5)
    for plot in (report.plot_weights, report.plot_convergence, report.plot_choice_rates):
        timed(plot, fit, ax=Figure().add_subplot())
    if profile is not None:
        timed(report.plot_discount, profile, ax=Figure().add_subplot())
    timed(report.plot_grid, fit, shape=(1, mdp.n_states), ax=Figure().add_subplot())
    timed(report.save_plot, fit, folder / "plot.png")
    timed(report.write_page, fit, folder / "page.html")
    timed(io.write_table, {"state": mdp.states.values, "zero": np.zeros(mdp.n_states)}, table)
    timed.command("clone", steps)
    timed.command("check", saved, steps)
    timed.command("counts", saved)
    timed.command("compare", saved, folder / "simpler")
    timed.command("ratios", saved, "--per", "x0")
    timed.command("what-if", saved, "--scale", "x0=2", "--out", folder / "what-if")
    timed.command("export", saved, "--out", folder / "table.csv")
    timed.command("plot", saved, "--out", folder / "plot.svg")
