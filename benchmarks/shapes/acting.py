"""Every job that acts, in an environment or as a bandit, and those that read its records."""

import gymnasium as gym
import minari
import numpy as np
from matplotlib.figure import Figure

import ulterior as ul
from benchmarks.shapes.clock import Clock
from ulterior import bandits, imitate, io, learn, report


def arms(timed: Clock, size: float) -> None:
    """A log of 100,000 rows, 100 arms and 10 features; and 1,000 live rounds."""
    rng, n_rows, n_arms, folder = np.random.default_rng(0), round(100_000 * size), 100, timed.folder
    contexts, actions = rng.normal(size=(n_rows, 10)), rng.integers(n_arms, size=n_rows)
    clicks = rng.random(n_rows) < 0.1 + 0.1 * (contexts[:, 0] * (actions % 2) > 0)
    log = timed.needed(bandits.Log.of, actions, clicks, np.full(n_rows, 1 / n_arms), contexts)
    timed(bandits.learn_policy, log)
    timed(bandits.evaluate, log, "uniform")
    timed.needed(io.write_bandit_log, log, table := folder / "log.csv")
    timed(io.read_bandit_log, table, names := [f"x{at}" for at in range(10)])
    timed(io.read_bandit_choices, table, "arm", log)
    problem, rounds = timed.needed(io.read_bandit_problem, table), round(1000 * size)
    kinds = [bandits.UCB, bandits.KLUCB, bandits.ThompsonSampling, bandits.LinUCB]
    live = [kind(n_arms, seed=0) for kind in [*kinds, bandits.EpsilonGreedy]]
    live += [
        bandits.ExploreThenCommit(n_arms, rounds),
        bandits.ContextualExploreThenCommit(n_arms, rounds),
    ]
    simulation = timed.needed(bandits.simulate, live[:3], problem, rounds, seed=0)
    timed(report.plot_regret, simulation, ax=Figure().add_subplot())
    for bandit in live:
        note = type(bandit).__name__
        decisions = timed.needed(bandit.decide_many, contexts[:rounds], note=note)
        timed(bandit.update_many, decisions, clicks[:rounds], note=note)
    timed.command("bandit simulate", table, "--horizon", rounds)
    timed.command("bandit learn", table, "--context", ",".join(names))
    timed.command("bandit evaluate", table, "--policy", "uniform")


def environments(timed: Clock, size: float) -> None:
    """10,000 steps of CartPole, and a lock or a ring of 100 states."""
    steps, n_states, folder = round(10_000 * size), round(100 * size), timed.folder
    env = gym.make("CartPole-v1")
    spaces, episodes = (env.observation_space, env.action_space), max(steps // 20, 2)
    policy = timed.needed(ul.model.make_policy, *spaces, seed=0)
    played = timed.needed(learn.collect_episodes, "CartPole-v1", policy, episodes, seed=0)
    timed(learn.evaluate, "CartPole-v1", policy, episodes, seed=0)
    gradient = timed.needed(learn.sampled_gradient, policy, played)
    inputs = policy.inputs(played.observations)
    timed(learn.fisher_product, policy, inputs, np.ones(len(inputs)))(gradient)
    training = timed.needed(learn.train, "CartPole-v1", steps=steps, seed=0)
    timed(report.plot_learning, training, ax=Figure().add_subplot())
    timed(ul.behavior_cloning, played, seed=0, note="neural")
    timed(ul.dagger, "CartPole-v1", training.policy, steps // 5, seed=0)
    timed(io.read_minari, _as_minari(played.lengths[: episodes // 5], env, folder))
    table = dict(zip("abcd", played.observations.T, strict=True)) | {"action": played.actions}
    timed(io.read_trajectories, table | {"episode": played.episodes, "step": played.times})
    timed.command("train", "CartPole-v1", "--steps", steps, "--out", folder / "run", needed=True)
    timed.command("evaluate", folder / "run", "--episodes", max(steps // 500, 2))
    shown = learn.collect_episodes("CartPole-v1", training.policy, 2, seed=0)
    fit = timed.needed(imitate.sampled_irl, "CartPole-v1", shown, steps=steps, seed=0)
    timed(report.plot_feature_gap, fit, ax=Figure().add_subplot())
    shown.save(folder / "shown")
    timed.command("irl", folder / "shown", "--env", "CartPole-v1", "--steps", steps)

    lock = learn.CombinationLock(n_states, seed=0)
    mdp = timed.needed(ul.from_gymnasium, lock, discount=0.9)
    tabular = ul.model.make_policy(lock.observation_space, lock.action_space)
    timed(learn.exact_gradient, mdp, tabular)
    timed(learn.ucbvi, lock, 200, horizon=10, seed=0)
    timed(learn.draws_needed, 0.1, n_states=n_states, n_actions=4, discount=0.9)

    def ring(states, actions, rng):
        return (states + actions + rng.integers(2, size=len(states))) % n_states, 1.0 * (
            states == 0
        )

    learned = timed.needed(
        learn.model_based_rl, ring, n_states, 4, 1000, discount=0.9, batched=True, seed=0
    )
    model = learned.model
    walks = ul.simulate(model, np.full((n_states, 4), 0.25), 10 * n_states, steps=100, seed=0)
    timed(learn.plan_from_counts, timed.needed(ul.count_mdp, walks, discount=0.9))
    io.write_steps(walks, model, folder / "walks.csv")
    timed(io.read_log, folder / "walks.csv", discount=0.9)
    features = np.random.default_rng(0).normal(size=(n_states, 2))
    ul.maxent_irl(model, features, walks).save(folder / "ring")
    timed.command("discount", folder / "ring")
    timed.command("demo", "--folder", folder / "demo")


def _as_minari(lengths, env, folder):
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    storage = MinariStorage.new(folder / "data", env.observation_space, env.action_space, env.spec)
    storage.update_metadata({"dataset_id": "made-up-v0", "minari_version": minari.__version__})
    storage.update_episodes(
        EpisodeBuffer(
            observations=np.zeros((length + 1, 4), np.float32),
            actions=np.zeros(length, np.int64),
            rewards=np.ones(length),
            terminations=np.zeros(length, bool),
            truncations=np.zeros(length, bool),
        )
        for length in lengths
    )
    return folder / "data"
