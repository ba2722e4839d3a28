"""Fits of simulated decisions in random MDPs, and every question that is asked of them."""

from functools import cache, partial

import numpy as np
from scipy import sparse

import ulterior as ul
from ulterior import analyse
from ulterior.report.plots import _wilson

NAMES = ("reward", "switch", "idle")
TRUE = np.array([2.0, -0.5, 0.0])


class World:
    """Two actions, and moves that are spread unevenly over the states, or over a few of them."""

    def __init__(self, n_states, discount=0.95, horizon=None, successors=None, n_features=2):
        rng = np.random.default_rng(0)
        moves = rng.dirichlet(np.full(n_states, 0.3), (n_states, 2))
        if successors:
            moves *= moves >= np.sort(moves)[..., -successors, None]
            moves /= moves.sum(axis=2, keepdims=True)
        own = np.repeat(rng.normal(size=(n_states, 1)), 2, axis=1)
        columns = [own, np.tile([0.0, 1.0], (n_states, 1)), rng.normal(size=(n_states, 2))]
        self.features, self.true = np.stack(columns[:n_features], axis=2), TRUE[:n_features]
        self.timing = {"discount": discount, "horizon": horizon}
        self.mdp = ul.MDP(moves, **self.timing, start=np.full(n_states, 1 / n_states))
        self.names, self.solution = NAMES[:n_features], self.solved(self.true)

    def solved(self, weights):
        return ul.soft_value_iteration(self.mdp.replace(rewards=self.features @ weights))

    def log(self, rng, episodes, weights=None):
        solution = self.solution if weights is None else self.solved(weights)
        return ul.simulate(self.mdp, solution.policy, episodes, steps=25, seed=rng)

    def fit(self, log, counted=False, **options):
        mdp = self.counted(log) if counted else self.mdp
        return ul.maxent_irl(mdp, self.features, log, names=self.names, **options)

    def counted(self, log):
        """The few pairs that a small log lacks are given."""
        unseen = np.bincount(2 * log.states + log.actions, minlength=len(self.mdp.pairs)) == 0
        given = sparse.diags_array(1.0 * unseen) @ self.mdp.pair_transitions
        given = given if unseen.any() else None
        return ul.count_mdp(log, **self.timing, partial=given, start=self.mdp.start)

    def outcome(self, weights):
        """The value, and the share of action 1, by plain means."""
        solution = self.solved(weights)
        uses = ul.occupancy(self.mdp, solution.policy, "average", steps=self.mdp.horizon or 4000)
        return np.array([self.mdp.start @ solution.values, uses[:, 1].sum()])

    @cache  # noqa: B019
    def what_if(self):
        before, after = (
            self.outcome(self.true),
            self.outcome(self.true * [0.5, 1, 1][: len(self.true)]),
        )
        return {"before_": before, "after_": after, "": after - before}


world = cache(World)


def with_groups(log, **groups):
    episodes = [np.append(log.states[a:b], log.next_states[b - 1]) for a, b in _spans(log)]
    actions = [log.actions[a:b] for a, b in _spans(log)]
    return ul.Demonstrations(episodes, actions, **groups)


def _spans(log):
    return zip(log.offsets[:-1], log.offsets[1:], strict=True)


def holds(low, truth, high):
    return bool(low <= truth <= high)


def of_weights(fit, true):
    covers = zip(fit.names, fit.intervals(), true, strict=True)
    return {f"weight of {name} covers": holds(low, at, high) for name, (low, high), at in covers}


def weights(shape, episodes, rng, counted=True, **options):
    place = world(*shape)
    fit = place.fit(place.log(rng, episodes), counted, **options)
    found = of_weights(fit, place.true)
    found["weight of reward bias"] = (fit.weights[0] - place.true[0], fit.std_errors[0])
    if fit.transition_test:
        found["test of the transitions rejects"] = fit.transition_test.p_value < 0.05
    return found


def of_questions(place, fit):
    """Ratios, tests of a weight at 0 and at its true value, groups that do not differ, what-ifs."""
    ratio, found = analyse.ratios(fit, "reward"), of_weights(fit, place.true)
    found["ratio covers"] = holds(ratio["low_95"][0], -0.25, ratio["high_95"][0])
    found["p-value of a weight rejects"] = fit.p_values[2] < 0.05
    if not fit.sampled:
        nulls = {
            "idle": {"idle": 0},
            "reward": {"reward": 2},
            "two weights": {"reward": 2, "idle": 0},
        }
        for name, null in nulls.items():
            test = analyse.likelihood_ratio(fit.refit(fixed=null), fit)
            found[f"likelihood ratio for {name} rejects"] = test.p_value < 0.05
    halves = analyse.by_group(fit, "half", vary="reward")
    found["group's weight covers"] = holds(halves.intervals()[0, 0], 2, halves.intervals()[0, 1])
    found["difference of groups rejects"] = halves.differences()["reward"] < 0.05
    if not fit.sampled:
        test = analyse.likelihood_ratio(fit, halves)
        found["likelihood ratio for groups rejects"] = test.p_value < 0.05
    changed = analyse.what_if(fit, scale={"reward": 0.5})
    for prefix, truths in place.what_if().items():
        for name, row, truth in zip(("value", "share"), (0, 2), truths, strict=True):
            low, high = (changed[f"{prefix}{end}_95"][row] for end in ("low", "high"))
            found[f"what-if {name} {prefix[:-1] or 'change'} covers"] = holds(low, truth, high)
    return found


def questions(shape, counted, rng):
    place = world(*shape, n_features=3)
    log = with_groups(place.log(rng, 200), groups={"half": np.arange(200) % 2})
    return of_questions(place, place.fit(log, counted))


def surveyed(counted, rng):
    """Episodes have expansion factors that vary tenfold."""
    place, factors = world(8, n_features=3), rng.uniform(20, 200, 200)
    log = with_groups(
        place.log(rng, 200), groups={"half": np.arange(200) % 2}, sampling_weights=factors
    )
    return of_questions(place, place.fit(log, counted))


def clustered_log(place, people, rng):
    """Each person's ten episodes are recorded three times over."""
    picked = np.repeat(np.arange(10 * people), 3)
    groups = {"person": picked // 10, "half": picked // 10 % 2}
    return with_groups(place.log(rng, 10 * people).select(picked), groups=groups)


def clustered(people, counted, rng):
    place = world(8, n_features=3)
    return of_questions(
        place, place.fit(clustered_log(place, people, rng), counted, cluster="person")
    )


def discount(n_states, counted, rng, people=None):
    place = world(n_states, 0.8)
    log = clustered_log(place, people, rng) if people else place.log(rng, 200)
    fit = place.fit(log, counted, cluster="person" if people else None)
    low, high = analyse.profile_discount(fit).interval
    return {"discount covers": holds(low, 0.8, high)}


def bootstrap(n_states, episodes, counted, rng):
    place = world(n_states)
    found = analyse.bootstrap(place.fit(place.log(rng, episodes), counted), seed=rng)
    ends = zip(place.names, found["low_95"], place.true, found["high_95"], strict=True)
    return {f"weight of {name} covers": holds(*rest) for name, *rest in ends}


def classes(counted, rng):
    place, sizes = world(8), np.bincount(rng.random(200) < 0.3)
    logs = [
        place.log(rng, size, [2.0, switch]) for size, switch in zip(sizes, (-0.5, 2), strict=True)
    ]
    parts = [(log.states, log.actions, log.next_states) for log in logs]
    states, actions, ahead = (
        np.concatenate(each).reshape(200, 25) for each in zip(*parts, strict=True)
    )
    log = ul.Demonstrations(np.column_stack([states, ahead[:, -1]]), actions)
    found = analyse.latent_classes(place.fit(log, counted), vary="switch", starts=1)
    return of_weights(found, [2, -0.5, 2, np.log(3 / 7)])


@cache
def hazardous():
    """Action 1 is ten times as likely to end the episode, in a fifth state that no log shows."""
    rng, ending = np.random.default_rng(0), np.array([0.02, 0.2])
    moves = np.zeros((5, 2, 5))
    moves[:4] = np.dstack([rng.dirichlet(np.ones(4), (4, 2)) * (1 - ending)[:, None], [ending] * 4])
    features = np.dstack([rng.normal(size=(4, 2)), np.tile([0.0, 1.0], (4, 1))])
    rewards = np.vstack([features.sum(axis=2), [0, 0]])
    mdp = ul.MDP(moves, rewards, discount=0.95, terminal=4)
    return mdp, features, ul.soft_value_iteration(mdp).policy


def ended_log(rng, count, **options):
    mdp, _, policy = hazardous()
    episodes = [(s[s < 4], a[s < 4]) for s, a in ul.simulate(mdp, policy, count, seed=rng)]
    return ul.Demonstrations(*zip(*episodes, strict=True), **options)


def ended(rng):
    log = ended_log(rng, 500, episodes="ended")
    return of_weights(ul.maxent_irl(ul.count_mdp(log, discount=0.95), hazardous()[1], log), [1, 1])


def cut_at_random(rng):
    """The question whether episodes ended is a test too, and should all but never be put here."""
    place = world(8)
    lengths = np.minimum(rng.geometric(0.1, 300), 25)
    episodes = [(s[:n], a[:n]) for (s, a), n in zip(place.log(rng, 300), lengths, strict=True)]
    try:
        place.fit(ul.Demonstrations(*zip(*episodes, strict=True)))
    except ul.InputError:
        return {"test of where episodes stop rejects": True}
    return {"test of where episodes stop rejects": False}


def plotted_rates(rng):
    """The bars on the plot of observed rates, for the states with the least and the most."""
    place = world(8)
    rates = analyse.choice_rates(place.fit(place.log(rng, 20)), 1)
    true = place.solution.policy.probabilities()[rates["state"], 1]
    low, high = _wilson(rates["observed"], rates["decisions"])
    ends = {"lowest": true.argmin(), "highest": true.argmax()}
    return {f"{name} rate covers": holds(low[at], true[at], high[at]) for name, at in ends.items()}


TRIALS = {
    "counted, 8 states, 5,000 steps": partial(weights, (8,), 200),
    "counted, 8 states, 50,000 steps": partial(weights, (8,), 2000),
    "counted, 40 states, 5,000 steps": partial(weights, (40,), 200),
    "counted, 40 states, 50,000 steps": partial(weights, (40,), 2000),
    "counted, 40 states, horizon 25": partial(weights, (40, 1.0, 25), 200),
    "counted, episodes that end": ended,
    "given, outer-product errors": partial(
        weights, (8,), 200, counted=False, errors="outer-product"
    ),
    "given, matching": partial(weights, (8, 0.95, 25), 2000, counted=False, estimator="matching"),
    "given, episodes cut at random": cut_at_random,
    "given, plotted rates": plotted_rates,
    "given, questions": partial(questions, (8,), False),
    "given, questions, horizon 25": partial(questions, (8, 0.95, 25), False),
    "counted, questions, 8 states": partial(questions, (8,), True),
    "counted, questions, 40 states": partial(questions, (40,), True),
    "given, sampling weights": partial(surveyed, False),
    "counted, sampling weights": partial(surveyed, True),
    "given, 6 clusters": partial(clustered, 6, False),
    "given, 12 clusters": partial(clustered, 12, False),
    "counted, 40 clusters": partial(clustered, 40, True),
    "given, discount": partial(discount, 8, False),
    "given, discount, 20 clusters": partial(discount, 8, False, people=20),
    "counted, discount, 8 states": partial(discount, 8, True),
    "counted, discount, 40 states": partial(discount, 40, True),
    "given, classes": partial(classes, False),
    "counted, classes": partial(classes, True),
    "given, bootstrap of 10 episodes": partial(bootstrap, 8, 10, False),
    "counted, bootstrap, 40 states": partial(bootstrap, 40, 200, True),
    "thinly counted, 40 states, 1,500 steps": partial(weights, (40,), 60),
    "thinly counted, 500 states, 10,000 steps": partial(weights, (500, 0.95, 25, 5), 400),
}
