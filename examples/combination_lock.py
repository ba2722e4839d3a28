"""Policy gradients never stumble on a long lock's reward, and UCBVI opens it. Simulated."""

from functools import partial

import numpy as np
from matplotlib import pyplot

import ulterior as ul

LENGTH, EPISODES = 12, 10_000
lock = partial(ul.learn.CombinationLock, LENGTH, n_actions=4, seed=0)

explored = ul.learn.ucbvi(lock(), EPISODES, seed=0)
trained = ul.learn.train(lock, "npg", steps=LENGTH * EPISODES, seed=0)
for name, result in {"UCBVI": explored, "NPG": trained}.items():
    opened = ul.learn.evaluate(lock, result.policy, 200, seed=1).mean
    print(f"{name} opens the lock in {opened:.0%} of episodes")

_, ax = pyplot.subplots(layout="constrained")
ul.report.plot_learning(explored, ax=ax)
ax.plot(np.cumsum(trained.curve.episodes), trained.curve.returns, color="darkorange")
ax.legend(["UCBVI", "natural policy gradient"])
ax.figure.savefig("combination_lock.png")
