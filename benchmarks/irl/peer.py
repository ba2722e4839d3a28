"""Runs one peer, in its own environment, on arrays from a file; prints its time and weights."""

import json
import sys
import time
import warnings

import numpy as np


def frame(data):
    import pandas

    return pandas.DataFrame({name: data[name] for name in ("episode", "state", "action", "ahead")})


def econirl_mce(data):
    from econirl import MCEIRL

    model = MCEIRL(
        n_states=len(data["features"]),
        n_actions=4,
        discount=1.0,
        horizon=int(data["horizon"]),
        feature_matrix=data["features"],
        feature_names=[f"x{k}" for k in range(data["features"].shape[1])],
        compute_se=False,
    )
    columns = {"state": "state", "action": "action", "id": "episode", "next_state": "ahead"}
    model.fit(frame(data), transitions=data["transitions"].swapaxes(0, 1), **columns)
    return model.coef_


def econirl_nfxp(data):
    from econirl import NFXP, RewardSpec

    reward = RewardSpec(data["features"], ["replacement", "maintenance"])
    model = NFXP(n_states=90, discount=0.9999, utility=reward, se_method="asymptotic")
    columns = {"state": "state", "action": "action", "id": "episode"}
    model.fit(frame(data), transitions=data["transitions"].swapaxes(0, 1), **columns)
    return model.coef_


def imitation_mce(data):
    from imitation.algorithms.mce_irl import MCEIRL
    from imitation.rewards.reward_nets import BasicRewardNet
    from seals.base_envs import TabularModelPOMDP

    n_states, horizon = len(data["features"]), int(data["horizon"])
    states, ahead = (data[name].reshape(-1, horizon) for name in ("state", "ahead"))
    env = TabularModelPOMDP(
        transition_matrix=data["transitions"],
        observation_matrix=data["features"],
        reward_matrix=np.zeros(n_states),
        horizon=horizon,
        initial_state_dist=np.bincount(states[:, 0], minlength=n_states) / len(states),
    )
    net = BasicRewardNet(env.observation_space, env.action_space, use_action=False, hid_sizes=[])
    for parameter in net.parameters():
        parameter.data.zero_()
    # It counts the state after the last decision too.
    visits = np.bincount(np.c_[states, ahead[:, -1]].ravel(), minlength=n_states) / len(states)
    MCEIRL(
        visits,
        env,
        net,
        np.random.default_rng(0),
        optimizer_kwargs={"lr": 0.03, "betas": (0.5, 0.999)},
        linf_eps=0,
        grad_l2_eps=1e-5,  # Its single precision can go no lower.
        log_interval=None,
    ).train(max_iter=600)
    return next(net.parameters()).detach().numpy().ravel()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    fit, arrays = globals()[sys.argv[1]], dict(np.load(sys.argv[2]))
    times = []
    for _ in range(int(sys.argv[3])):  # The first run imports and compiles.
        started = time.perf_counter()
        weights = fit(arrays)
        times.append(time.perf_counter() - started)
    print(json.dumps({"first": times[0], "warm": times[-1], "weights": np.ravel(weights).tolist()}))
