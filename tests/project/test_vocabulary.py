"""A command's option has the name and the default that Python's argument has."""

import inspect
from dataclasses import is_dataclass
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

import ulterior as ul
from ulterior.cli import options

NETWORK, CHANGES = "io.read_network", "routes.RouteModel.changed io.read_demand"
# Each command, with the calls that it hands its options to.
CALLS = {
    "analyse:check": "analyse.check io.read_like",
    "analyse:counts": "analyse.choice_rates io.read_like",
    "analyse:ratios": "analyse.ratios",
    "analyse:bootstrap": "analyse.bootstrap",
    "analyse:discount": "analyse.profile_discount",
    "analyse:groups": "analyse.by_group",
    "analyse:classes": "analyse.latent_classes",
    "analyse:random": "analyse.random_weights",
    "analyse:drift": "analyse.drift",
    "what_if:what_if": f"{CHANGES} routes.assign imitate.MaxEntFit.counterfactual analyse.what_if",
    "what_if:elasticities": "io.read_demand routes.assign imitate.MaxEntFit.counterfactual "
    "analyse.elasticities",
    "fit:fit": "fit_panel io.StepFormat fit_tables maxent_irl",
    "fit:predict": "panels.predict",
    "solve:solve": "read_mdp solve",
    "routes:fit": f"routes.fit io.read_trips {NETWORK}",
    "routes:score": "routes.RouteFit.score io.read_like",
    "routes:sample": f"{CHANGES} routes.RouteModel.with_routes routes.RouteModel.sample",
    "routes:destinations": "io.read_destinations routes.RouteModel.destination_probabilities",
    "traces:match": f"{NETWORK} io.read_traces routes.match",
    "traffic:assign": f"{NETWORK} {CHANGES} routes.assign",
    "traffic:flows": f"{CHANGES} routes.assign",
    "traffic:model": f"{NETWORK} io.read_demand routes.assign routes.Ends",
    "policies:irl": "io.read_trajectories learn.Recipe learn.Settings imitate.sampled_irl",
    "policies:train": "learn.Recipe learn.Settings learn.train",
    "policies:clone": "io.read_examples behavior_cloning",
    "policies:evaluate": "learn.Recipe learn.evaluate",
    "bandit:simulate": "io.read_bandit_problem bandits.ExploreThenCommit bandits.EpsilonGreedy "
    "bandits.LinUCB bandits.simulate",
    "bandit:learn": "bandits.learn_policy io.read_bandit_log",
    "bandit:evaluate": "bandits.evaluate io.read_bandit_log",
}
# Options that Python calls otherwise. A new one should not join them.
RENAMED = {
    "changes": "attributes",
    "count": "n_classes",
    "fit": "model",
    "gps_crs": "crs",
    "group": "groups",
    "rate_of": "action",
    "seeds": "n_seeds",
    "unforeseen": "foreseen",
    "weight": "weights",
    "whole_return": "reward_to_go",
}
# Those that name a file to write, or choose what is called and how its input is made.
OWN = "json out save plot table pairs_out turns_out fixes_out resume start_from test first gps "
OWN += "sweep actions features candidates from_link from_node to_link to_node "
OWN += "means algorithm arm policy_column"


def options_of(command):
    """Return each option's default, with those that come in a group."""
    found = {}
    function = resolve_name(f"ulterior.cli.{command}")
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY:
            default = parameter.default
            found |= vars(default) if is_dataclass(default) else {name: default}
    return found


@pytest.mark.parametrize("command", CALLS)
def test_a_commands_names_and_defaults_are_pythons(command):
    theirs = {}
    for call in CALLS[command].split():
        theirs |= inspect.signature(attrgetter(call)(ul)).parameters
    for option, default in options_of(command).items():
        name = option if option in theirs else RENAMED.get(option)
        assert name in theirs or option in OWN.split(), option
        # A command leaves these to Python.
        if any(default is each for each in (None, False, (), inspect.Parameter.empty)):
            continue
        # It always repeats itself, and must choose where Python insists on a value.
        if name in theirs and not (name == "seed" and theirs[name].default is None):
            assert theirs[name].default in (default, inspect.Parameter.empty), option


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cost=-1,time=2.5e-1,`by car`=3", {"cost": -1, "time": 0.25, "`by car`": 3}),
        ("road=main=1,lanes=2=3,toll=4", {"road=main": 1, "lanes=2": 3, "toll": 4}),
        ("lanes=2,3=0.5", {"lanes=2,3": 0.5}),
        ("hours=300, site=north=0", {"hours=300, site=north": 0}),
        ("min(a==1,b)=2", {"min(a==1,b)": 2}),
    ],
)
def test_commas_part_weights_unless_they_are_in_a_name(text, expected):
    assert options.numeric_assignments("--fix", [text]) == expected


@pytest.mark.parametrize("command", ["check", "counts", "report"])
@pytest.mark.parametrize("option", [("--column", "state=zone"), ("--features", "offers.csv")])
def test_options_for_held_out_data_are_refused_without_any(cli, tmp_path, command, option):
    saved = Path(__file__).with_name("saved") / "MaxEntFit.ul"
    refusal = cli(command, saved, *option, "--out", tmp_path / "page.html").err
    assert f"{option[0]} is for a table of held-out data" in refusal


def test_neural_features_are_asked_for_as_in_python(cli, tmp_path):
    ul.learn.collect_episodes("CartPole-v1", lambda _: 0, 1, seed=0).save(shown := tmp_path / "a")
    given = "irl", shown, "--env", "CartPole-v1", "--steps", 1, "--no-test", "--features"
    assert "unit 1" in cli(*given, "neural", "--json").out
    assert "not both" in cli(*given, "neural,x0").err


def test_commas_part_features_of_a_simulator_as_they_do_those_of_routes():
    still, names = np.tile([1.0, 0.0, 0.0], (201, 1)), np.array(["up", "side", "speed"])
    fit = ul.imitate.sampled_irl(
        "Pendulum-v1", [still], "up, max(side, speed)", observation_names=names, steps=1, seed=0
    )
    assert fit.names == ("up", "max(side, speed)")


def test_a_what_if_takes_several_weights_in_one_option(cli):
    saved = Path(__file__).with_name("saved") / "version-2" / "MaxEntFit.ul"
    first, second = (f"{name}=2" for name in ul.load(saved).names[:2])
    apart = cli("what-if", saved, "--scale", first, "--scale", second, "--json").json
    assert cli("what-if", saved, "--scale", f"{first},{second}", "--json").json == apart


def test_an_expression_given_for_a_table_of_changes_is_pointed_to_its_option():
    with pytest.raises(ul.InputError, match=r"write what-if --change\.$"):
        options.Scenario(changes=Path("length * 2")).read(None, None)
