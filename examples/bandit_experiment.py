"""A pricing experiment from plan to verdict, on simulated customers."""

import numpy as np

import ulterior as ul

PRICES = [4, 7, 10]
rng = np.random.default_rng(0)


def revenue(price, loyalty):
    """Loyal customers will pay more. The bandits do not know this."""
    return price * (rng.logistic(loc=5 + 6 * loyalty, size=np.shape(loyalty)) > price)


# Beforehand: which rule would lose least, going by a small pilot?
pilot = {price: revenue(price, rng.random(200)) for price in PRICES}
problem = ul.bandits.BanditProblem.of_rewards(pilot, reward_range=(0, 10))
rules = ul.UCB, ul.bandits.KLUCB, ul.bandits.ThompsonSampling
rivals = [rule(PRICES, reward_range=(0, 10)) for rule in rules]
print(ul.bandits.simulate(rivals, problem, 20_000, n_seeds=30, delay=500, seed=0).summary())
print()

# The experiment: 500 customers a day, whose purchases are known that evening.
bandit = ul.bandits.ThompsonSampling(PRICES, reward_range=(0, 10), log=True, seed=0)
for _ in range(40):
    loyalty = rng.random(500)
    decisions = bandit.decide_many(loyalty[:, None])
    bandit.update_many(decisions, revenue(np.array([d.arm for d in decisions]), loyalty))
print(bandit.summary(), end="\n\n")

# Afterwards: what would the lowest price have earned? The log holds few such rows.
print(ul.bandits.evaluate(bandit.log(), {4: 1.0}).summary())
