"""Published tables and the model files in examples/models, against independent fits."""

import tomllib
from pathlib import Path

import numpy as np
import pytest

import ulterior as ul

MODELS = Path(__file__).parents[2] / "examples" / "models"

# The table; the log-likelihood; and each feature's weight and, where it is known, its error.
REFERENCES = {
    "careers": (
        "careers/panel.csv",
        -13120.0455,
        [1.24539, -1.74745, -1.20455, -1.16267, -0.21307, -2.41969, 0.14986, 0.33638, 0.33967],
        [0.03821, 0.06582, 0.08585, 0.04511, 0.01255, 0.06916, 0.00877, 0.01352, 0.01418],
    ),
    "swissmetro": (
        "swissmetro/swissmetro.dat",
        -5331.252,
        [-0.70119, -0.15463, -1.27786, -1.08379],
        [0.05487, 0.04324, 0.05688, 0.05183],
    ),
    "electricity": (
        "electricity/choices.csv",
        -4958.649,
        [-0.6252, -0.1083, 1.4422, 0.9955, -5.4628, -5.8400],
        None,
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_fit_equals_its_reference(name, real_data):
    table, log_likelihood, weights, errors = REFERENCES[name]
    fit = ul.fit_panel(real_data / table, MODELS / f"{name}.toml")
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=1e-3)
    np.testing.assert_allclose(fit.weights, weights, atol=1e-5 if errors else 1e-4)
    if errors:
        np.testing.assert_allclose(fit.std_errors, errors, atol=1e-5)
    again = ul.analyse.check(fit, ul.io.read_like(fit, real_data / table))
    assert again.log_likelihood == pytest.approx(log_likelihood, abs=1e-3)


def test_the_buses_are_refused_without_their_reset(real_data):
    """Pooled, the falls at replacements would pass for wear, and give the myopic weights."""
    model = tomllib.loads((MODELS / "buses.toml").read_text())
    del model["states"]["miles"]["reset"]
    with pytest.raises(ul.InputError, match="after action 1 are quite unlike the others"):
        ul.fit_panel(real_data / "rust_bus/panel.csv", model)


def test_rusts_buses_from_their_odometers(real_data, cli, tmp_path):
    panel, saved = real_data / "rust_bus/panel.csv", tmp_path / "buses.fit"
    assert cli("fit", panel, "--model", MODELS / "buses.toml", "--out", saved).code == 0
    fit = ul.load(saved)
    assert (np.abs(fit.weights - [9.75572, 2.62761]) < 0.05 * np.array([0.90114, 0.47142])).all()
    np.testing.assert_allclose(fit.std_errors, [0.904, 0.471], rtol=0.01)
    increments = fit.mdp.as_counted().pair_transitions[[0]].data
    np.testing.assert_allclose(increments, [0.3536, 0.6346, 0.0118], atol=1e-4)
    assert list(fit.mdp.states)[:2] == [0, 5000]
    myopic = ul.fit_panel(panel, MODELS / "buses.toml", discount=0)
    test = ul.analyse.likelihood_ratio(myopic, fit)
    assert test.statistic == pytest.approx(2 * (306.641 - 300.242), abs=0.01)


def test_the_model_files_are_short():
    lines = {path.stem: len(path.read_text().splitlines()) for path in MODELS.glob("*.toml")}
    assert lines.pop("careers") <= 50
    assert max(lines.values()) <= 30
