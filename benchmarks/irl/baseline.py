"""The same mathematics in careful NumPy and SciPy: sparse, action by action, and in place."""

import numpy as np
from scipy import optimize


class PlainMatching:
    """The matching objective of a workload, for each episode, to be minimised."""

    def __init__(self, work):
        n_states = len(work.features)
        by_action = np.arange(4 * n_states).reshape(n_states, 4).T.ravel()
        self.moves = work.transitions[by_action]
        self.moves.sum_duplicates()
        self.arrivals = self.moves.T.tocsr()
        self.features, self.episodes = work.features, len(work.states)
        self.start = np.bincount(work.states[:, 0], minlength=n_states) / self.episodes
        visits = np.bincount(work.states[:, :-1].ravel(), minlength=n_states)
        self.expert = visits @ work.features / self.episodes
        self.policy = np.empty((work.horizon, 4, n_states))

    def __call__(self, weights):
        rewards, values = self.features @ weights, np.zeros(len(self.start))
        for shares in self.policy[::-1]:
            q = (self.moves @ values).reshape(shares.shape)
            best = q.max(axis=0)
            q -= best
            np.exp(q, out=shares)
            total = shares.sum(axis=0)
            shares /= total
            values = np.log(total, out=total)
            values += best
            values += rewards
        masses, visits, flows = self.start, np.zeros(len(self.start)), np.empty_like(shares)
        for shares in self.policy:
            visits += masses
            masses = self.arrivals @ np.multiply(shares, masses, out=flows).ravel()
        return self.start @ values - weights @ self.expert, visits @ self.features - self.expert


def plain_fit(work):
    """Return the weights by L-BFGS, and their errors from differences of the gradient."""
    loss, n_features = PlainMatching(work), work.features.shape[1]
    options = {"gtol": 1e-6, "ftol": 0, "maxcor": 20}
    best = optimize.minimize(
        loss, np.zeros(n_features), jac=True, method="L-BFGS-B", options=options
    )
    hessian = [(loss(best.x + 1e-6 * axis)[1] - best.jac) / 1e-6 for axis in np.eye(n_features)]
    return best.x, np.sqrt(np.linalg.inv(hessian).diagonal() / loss.episodes)
