"""Adds a small saved file of each kind that a folder lacks. It never rewrites one.

    python tests/project/write_samples.py tests/project/saved/version-2

`test_saved_files.py` opens every folder under `saved/` that has a `contents.json`.
"""

import json
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import numpy as np

import ulterior as ul
from ulterior import analyse, bandits, estimate, imitate, learn


def contents(result):
    """Plain values that a later release must still find in the file."""
    if type(result) is estimate.Estimate:
        return [result.weights.round(6).tolist()]
    if not hasattr(result, "table"):
        return [repr(result)]
    columns = map(np.asarray, result.table().values())
    return [
        np.nan_to_num(c, posinf=1e9, neginf=-1e9).round(6).tolist()
        if c.dtype.kind == "f"
        else c.tolist()
        for c in columns
    ]


def of_steps():
    rng = np.random.default_rng(0)
    mdp = ul.MDP(rng.dirichlet(np.ones(3), (3, 2)), rng.random((3, 2)), horizon=4, states="abc")
    shown, features = ul.simulate(mdp, np.full((3, 2), 0.5), 20, seed=0), rng.random((3, 2, 2))
    shown = ul.Demonstrations(*zip(*shown, strict=True), groups={"side": ["left", "right"] * 10})
    fit = ul.maxent_irl(mdp, features, shown)
    yield from (mdp, shown, fit, ul.solve(mdp), ul.Occupancy(ul.occupancy(mdp, fit.policy)))
    yield from (analyse.check(fit), analyse.choice_rates(fit), analyse.ratios(fit, "x0"))
    yield from (analyse.bootstrap(fit, 3), analyse.profile_discount(fit))
    yield from (analyse.by_group(fit, "side"), analyse.latent_classes(fit, vary="x0", starts=1))
    yield from (analyse.drift(fit, "x0", knots=2, foreseen=each) for each in (True, False))
    parts = {field.name: getattr(fit, field.name) for field in fields(estimate.Estimate)}
    yield from (estimate.Estimate(**parts), estimate.FitSpecification(fixed={"x0": 1.0}))
    yield analyse.random_weights(fit, "x0", draws=8)
    yield analyse.what_if(fit, scale={"x0": 2})
    yield from (analyse.sweep(fit, "x0", [0.5, 1.0]), analyse.elasticities(fit))
    yield analyse.likelihood_ratio(fit.refit(fixed={"x0": 0}), fit)
    yield imitate.neural_irl(mdp, features, shown, hidden=(2,), seed=0)
    yield learn.simulation_lemma(mdp, mdp.replace(rewards=np.zeros(3)), fit.policy)
    yield learn.train_exactly(mdp.replace(horizon=None, discount=0.5))
    yield learn.model_based_rl(lambda state, action: (0, action), 1, 2, 5, discount=0.5, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        ul.maxent_irl(mdp, features, shown, checkpoint=(checkpoint := Path(folder, "progress")))
        yield ul.load(checkpoint)


def of_tables():
    """A fit with counted transitions, which remembers how its table was read."""
    rng = np.random.default_rng(0)
    rows = dict(zip(["state", "action"], rng.integers(2, size=(2, 120)), strict=True))
    rows |= {"episode": np.arange(120) // 20, "step": np.arange(120) % 20}
    features = {"state": [0, 0, 1, 1], "action": [0, 1, 0, 1], "x": [0.0, 1.0, 0.5, 0.0]}
    yield ul.fit_tables(rows, features=features, discount=0.5, episodes="cut")
    yield ul.io.read_examples({"state": rng.random(5), "action": [0, 1, 0, 1, 1]})


def of_panels():
    """Yield a name's suffix and a fit: one with state variables, and one of one-shot choices."""
    rng = np.random.default_rng(0)
    renews, prices = rng.random((8, 10)) < 0.3, rng.integers(1, 3, (8, 10))
    wear = np.zeros((8, 10), int)
    for step in range(9):
        wear[:, step + 1] = wear[:, step] * ~renews[:, step] + rng.integers(2, size=8)
    rows = {"episode": np.arange(80) // 10, "step": np.arange(80) % 10, "wear": wear.ravel()}
    rows |= {"price": prices.ravel(), "action": np.where(renews.ravel(), "renew", "keep")}
    states = {
        "wear": {"width": 1, "bins": 3, "moves": "increments", "reset": "action == 'renew'"},
        "price": {"given": "price"},
    }
    features = {"upkeep": {"keep": "wear"}, "cost": "price * (action == 'renew')"}
    model = {"discount": 0.5, "states": states, "features": features, "episodes": "cut"}
    yield "-from-a-panel", [ul.fit_panel(rows, model)]
    rows["brand"] = rng.choice(["red", "blue"], 80)
    model = {"discount": 0, "features": features | {"brand": {"renew": "brand"}}}
    yield "-one-shot", [ul.fit_panel(rows, model)]


def of_trips():
    city = ul.routes.generate_city(3, kept=1.0, seed=0)
    model = ul.routes.RouteModel.of(city, {"length_km": -15.0})
    trips = model.sample(city.links.values[:10], city.links.values[10:20], seed=0)
    yield from (city, model, trips, ul.routes.fit(trips, "length_km"), model.score(trips))
    yield ul.routes.match(traces := ul.routes.simulate_traces(trips, 50, 5, seed=0))
    sightings = ul.routes.Sightings.of(city, [trips[at][::2] for at in range(len(trips))])
    yield from (sightings, ul.routes.fit(sightings, "length_km"))
    yield from (fit := ul.routes.fit(traces, "length_km"), fit.traces)
    yield traces
    yield model.flows(city.links.values[:2], city.links.values[10:12])
    demand = ul.routes.Demand(("node", "node"), np.array([0, 2]), np.array([8, 6]), np.ones(2))
    yield demand
    asked = {"congested": "length_km", "capacity": "2", "turns": True, "skims": True}
    yield ul.routes.assign(city, demand, weights={"length_km": -15.0}, **asked)


def of_stretches():
    network = ul.routes.Network.of([0, 1, 1, 2, 2], [1, 2, 2, 3, 3], {"x": [0, 1, 2, 1, 2]})
    trips = ul.routes.Trips.of(network, [[0, 1, 3], [0, 2, 4], [0, 1, 3]])
    yield ul.routes.fit(trips, "x", offsets="path", longest_stretch=3, fewest_trips=1, penalty=1)


def of_travellers():
    """A fit with a traveller's column, a table by destination, link size and a nest."""
    links = {"link_id": range(7), "from_node": [0, 1, 1, 2, 2, 2, 3]}
    links |= {"to_node": [1, 2, 2, 3, 3, 3, 4], "x": [0, 1, 2, 1, 2, 1.5, 0]}
    signs = {"link_id": [1, 4], "destination": [6, 6], "signed": [1.0, 1.0]}
    network = ul.io.read_network(links, by_destination=signs)
    truth = {"x": -1.0, "x*income": -0.5, "signed": 0.5}
    people = {"income": np.arange(200) % 2}
    trips = ul.routes.RouteModel.of(network, truth, columns=people).sample(
        [0] * 200, [6] * 200, columns=people, seed=0
    )
    yield ul.routes.fit(trips, [*truth, "link_size"], nest="exits", fixed={"link_size": -0.1})


def of_policies():
    run = learn.train("CartPole-v1", "actor-critic", hidden=(2,), steps=1, seed=0)
    yield from (run, run.policy, learn.evaluate("CartPole-v1", run.policy, 3, seed=0))
    yield ul.behavior_cloning(
        np.arange(20.0)[:, None], np.sin(np.arange(20)), policy="linear", seed=0
    )
    yield ul.dagger(
        "CartPole-v1", lambda seen: int(seen[2] > 0), 10, rounds=2, policy="linear", seed=0
    )
    yield ul.io.read_trajectories({"x": [0.5, 1.5], "action": [1, 0], "terminated": [0, 1]})
    yield learn.ucbvi(learn.CombinationLock(2, seed=0), 10, seed=0)


def of_simulators():
    """Yield a name's suffix and its results, with a reward for each kind of features."""
    env = learn.Recipe("CartPole-v1", {"max_episode_steps": 60})
    shown = learn.collect_episodes(env, lambda seen: int(3 * seen[2] + seen[3] > 0), 2, seed=0)

    def fitted(features=None):
        return imitate.sampled_irl(env, shown, features, hidden=(2,), steps=200, seed=0)

    fit = fitted()
    yield "", [shown, fit, fit.reward]
    yield "-tabular", [learn.train("FrozenLake-v1", steps=1, seed=0)]
    yield "-tested", [tested := fit.tested(steps=1)]
    yield "", [tested.trial]
    fallen = learn.collect_episodes(env, lambda seen: int(seen[2] > 0), 2, seed=0)
    yield "-with-endings", [imitate.sampled_irl(env, fallen, hidden=(2,), steps=200, seed=0)]
    yield "-of-expressions", [fitted({"tilt": "next_x2**2", "push": "action"}).reward]
    yield "-of-a-function", [fitted(lambda seen, *_: {"tilt": seen[:, 2] ** 2}).reward]
    yield "-of-a-network", [fitted("neural").reward]


def of_bandits():
    rng, options = np.random.default_rng(0), {"log": True, "seed": 0}
    plain = [kind(2, horizon=50, **options) for kind in (bandits.ExploreThenCommit, ul.UCB)]
    plain += [kind(2, **options) for kind in (bandits.KLUCB, bandits.ThompsonSampling)]
    contextual = [bandits.ContextualExploreThenCommit(2, horizon=50, **options)]
    contextual += [bandits.LinUCB(2, **options), bandits.EpsilonGreedy(2, epsilon=0.5, **options)]
    for bandit in plain + contextual:
        for _ in range(40):
            context = dict(zip("xy", rng.random(2), strict=True)) if bandit in contextual else None
            decision = bandit.decide(context)
            bandit.update(decision, float(rng.random() < 0.5))
        yield bandit
    log = bandit.log()
    yield from (log, bandits.learn_policy(log), bandits.evaluate(log, {0: 1.0}))
    yield bandits.simulate(ul.UCB(2, horizon=20), [0.2, 0.8], 20, n_seeds=3, seed=0)


def write(folder, groups):
    folder.mkdir(exist_ok=True)
    index = folder / "contents.json"
    known = json.loads(index.read_text()) if index.exists() else {}
    for suffix, results in groups:
        for result in results:
            if (name := type(result).__name__ + suffix) not in known:
                result.save(folder / f"{name}.ul")
                known[name] = contents(result)
    lines = (f"{json.dumps(name)}: {json.dumps(known[name])}" for name in sorted(known))
    index.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for lock in folder.glob(".*.lock"):
        lock.unlink()


if __name__ == "__main__":
    plain = *of_steps(), *of_trips(), *of_policies(), *of_bandits()
    groups = ("", plain), ("-from-tables", of_tables()), *of_panels(), *of_simulators()
    richer = ("-with-path-offsets", of_stretches()), ("-of-travellers", of_travellers())
    write(Path(sys.argv[1]), (*groups, *richer))
