"""A command's option has the name and the default that Python's argument has."""

import inspect
from dataclasses import is_dataclass
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest

import ulterior as ul
from ulterior.cli import options

# Each command, with the calls that it hands its options to.
CALLS = {
    "analyse:check": "analyse.check",
    "analyse:ratios": "analyse.ratios",
    "analyse:bootstrap": "analyse.bootstrap",
    "analyse:discount": "analyse.profile_discount",
    "analyse:classes": "analyse.latent_classes",
    "analyse:random": "analyse.random_weights",
    "analyse:drift": "analyse.drift",
    "what_if:what_if": "analyse.what_if",
    "what_if:elasticities": "analyse.elasticities",
    "fit:fit": "fit_tables maxent_irl",
    "solve:solve": "solve",
    "routes:fit": "routes.fit io.read_trips io.read_network",
    "routes:sample": "routes.RouteModel.sample",
    "policies:clone": "behavior_cloning",
    "policies:evaluate": "learn.evaluate",
    "bandit:simulate": "bandits.simulate bandits.EpsilonGreedy bandits.LinUCB",
    "bandit:learn": "bandits.learn_policy io.read_bandit_log",
    "bandit:evaluate": "bandits.evaluate io.read_bandit_log",
}


def defaults_of(function):
    """Those that say something: a command leaves None, False and () to Python."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        found |= vars(default) if is_dataclass(default) else {name: default}
    left_out = (None, False, (), inspect.Parameter.empty)
    return {name: d for name, d in found.items() if not any(d is each for each in left_out)}


@pytest.mark.parametrize("command", CALLS)
def test_a_commands_defaults_are_pythons(command):
    given = defaults_of(resolve_name(f"ulterior.cli.{command}"))
    assert given
    theirs = {}
    for call in CALLS[command].split():
        theirs |= inspect.signature(attrgetter(call)(ul)).parameters
    for name, default in given.items():
        name = "n_classes" if name == "count" and "n_classes" in theirs else name
        assert name in theirs
        # A command always repeats itself, and must choose where Python insists on a value.
        is_seed = name == "seed" and theirs[name].default is None
        assert is_seed or theirs[name].default in (default, inspect.Parameter.empty), name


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


def test_an_expression_given_for_a_table_of_changes_is_pointed_to_its_option():
    with pytest.raises(ul.InputError, match=r"write what-if --change\.$"):
        options.Scenario(changes=Path("length * 2")).read(None, None)
