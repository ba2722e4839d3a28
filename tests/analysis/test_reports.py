"""The commands, exports, plots and pages, with labels that must stay text."""

import base64
import csv
import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import sparse

import ulterior as ul

AWKWARD = ["<script>", "=1+1", "a_b%", "$x$"]


@pytest.fixture(scope="module")
def awkward_fit():
    rng = np.random.default_rng(0)
    mdp = ul.MDP(rng.dirichlet(np.ones(4), (4, 4)), discount=0.9, states=AWKWARD, actions=AWKWARD)
    shown = ul.simulate(mdp, np.full((4, 4), 0.25), 30, steps=10, seed=0)
    return ul.maxent_irl(mdp, rng.normal(size=(4, 4, 4)), shown, names=AWKWARD)


def new_axes():
    return Figure().add_subplot()


def drawn_texts(page):
    pictures = map(base64.b64decode, re.findall(r'base64,([^"]+)"', page))
    return {text.strip() for svg in pictures for text in ElementTree.fromstring(svg).itertext()}


def test_the_demo_recovers_its_weights_and_writes_pages(cli, tmp_path):
    found = cli("demo", "--folder", tmp_path / "new", "--json").json
    for part in (found, found["routes"]):
        for name, true in part["true_weights"].items():
            assert abs(part["weights"][name] - true) < 3.5 * part["std_errors"][name]
    assert "Does it predict?" in (tmp_path / "new" / "park.html").read_text()
    (tmp_path / "mine.txt").write_text("mine")
    assert "holds other files" in cli("demo", "--folder", tmp_path).err


@pytest.mark.parametrize(
    "command",
    [
        "check park.fit",
        "check park.fit steps.csv",
        "check city/city.fit city/trips.csv",
        "counts park.fit",
        "counts park.fit --rate-of north",
        "counts city/city.fit --actions",
        "ratios city/city.fit --per length_km",
        "bootstrap park.fit --replicates 5",
        "discount park.fit",
        "what-if park.fit --scale mud=2 --transitions transitions.csv --features features.csv",
        "what-if city/city.fit --close 5 --demand city/demand.csv",
        "classes park.fit --vary mud --starts 1",
    ],
)
def test_each_answer_is_saved_exported_and_reported(cli, demo, tmp_path, monkeypatch, command):
    monkeypatch.chdir(demo)
    saved, table, page = (tmp_path / name for name in ("answer", "answer.csv", "answer.html"))
    assert "caveats" in cli(*command.split(), "--json", "--out", saved).json
    answer = ul.load(saved)
    assert cli("export", saved).out.strip() == answer.summary()
    assert (
        cli("export", saved, "--out", table).code == cli("report", saved, "--out", page).code == 0
    )
    header, *rows = csv.reader(table.read_text().splitlines())
    assert (header, len(rows)) == (list(answer.to_frame()), len(answer.to_frame()))
    assert html.escape(answer.title()) in page.read_text()


def test_groups_and_comparisons_from_the_command_line(cli, demo, tmp_path):
    rows = (demo / "steps.csv").read_text().splitlines()
    episode = rows[0].split(",").index("episode")
    sides = ["side", *("ab"[int(row.split(",")[episode]) % 2] for row in rows[1:])]
    (steps := tmp_path / "steps.csv").write_text("\n".join(map("{},{}".format, rows, sides)))
    pooled, split = tmp_path / "pooled.fit", tmp_path / "split.fit"
    tables = [f"--{name}={demo / name}.csv" for name in ("transitions", "features")]
    cli(
        "fit",
        steps,
        *tables,
        "--discount=0.98",
        "--terminal=r0c11",
        "--group=side",
        "--out",
        pooled,
    )
    found = cli("groups", pooled, "side", "--vary", "mud", "--json", "--out", split).json
    assert list(found["weights"]) == ["step", "grass", "mud [a]", "mud [b]", "shade"]
    assert "BIC prefers pooled" in cli("compare", pooled, split).out
    assert cli("compare", pooled, split, "--test", "--json").json["degrees_of_freedom"] == 1


def test_an_output_never_replaces_an_input(cli, demo):
    before = (fit := demo / "park.fit").read_bytes()
    for command in ("report", "export", "plot", "check"):
        assert "would be lost" in cli(command, fit, "--out", fit).err
    assert fit.read_bytes() == before


def test_plots_draw_the_results_own_numbers(demo):
    fit, city = ul.load(demo / "park.fit"), ul.load(demo / "city" / "city.fit")
    ax = ul.report.plot_weights(fit, ax=new_axes())
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], fit.intervals())
    ax = ul.report.plot_grid(fit, "value", ax=new_axes())
    value = ul.soft_value_iteration(fit.mdp).values[fit.mdp.states.index("r2c10", "state")]
    assert ax.images[0].get_array()[2, 10] == value
    beside_the_cafe = fit.mdp.states.index("r0c10", "state")
    assert ax.collections[0].U[beside_the_cafe] > 0.5
    ax = ul.report.plot_flows(city, ax=new_axes())
    busiest = city.model.flows(city.demand).links["flow"].argmax()
    assert city.network.coordinates[city.network.tails[busiest], 0] in ax.lines[-1].get_xdata()


def test_a_picture_is_written_or_its_choices_are_named(cli, demo, tmp_path):
    assert cli("plot", demo / "park.fit", "--kind", "rates", "--out", tmp_path / "a.png").code == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    refusal = cli("plot", demo / "park.fit", "--kind", "regret", "--out", tmp_path / "b.png")
    assert "Its plots are: weights, rates" in refusal.err


def test_labels_stay_text_everywhere(awkward_fit, tmp_path):
    ul.report.write_page(awkward_fit, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page + awkward_fit._repr_html_()
    assert set(AWKWARD) <= drawn_texts(page)
    assert all(label in awkward_fit.summary() for label in AWKWARD)
    latex = awkward_fit.to_latex()
    assert all(text in latex for text in (r"\textless{}script", r"a\_b\%", r"\$x\$"))
    assert all(text in awkward_fit.to_markdown() for text in ("&lt;script", "a_b%", r"\$x\$"))
    awkward_fit.to_csv(tmp_path / "table.csv")
    cells = [row[0] for row in csv.reader((tmp_path / "table.csv").read_text().splitlines())]
    assert cells[1:] == ["<script>", "'=1+1", "a_b%", "$x$"]


def test_a_page_for_a_million_states_is_small(tmp_path):
    n = 1000 * 1000
    ahead = np.column_stack([np.arange(n), np.minimum(np.arange(n) + 1, n - 1)]).ravel()
    moves = sparse.csr_array((np.ones(2 * n), ahead, np.arange(2 * n + 1)))
    solved = ul.solve(ul.MDP(moves, np.random.default_rng(0).random((n, 2)), horizon=3))
    ul.report.write_page(solved, page := tmp_path / "page.html", shape=(1000, 1000))
    assert page.read_text().count("<img") == 2
    assert page.stat().st_size < 5e6


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_shows_the_page_whole_at_the_width_of_a_phone(awkward_fit, tmp_path):
    ul.report.write_page(awkward_fit, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    (frame := tmp_path / "frame.html").write_text(
        f'<meta charset="utf-8"><iframe width="360" srcdoc="{html.escape(page)}"></iframe><script>'
        "onload = () => { const d = frames[0].document;"
        "document.body.textContent = JSON.stringify({"
        "spill: d.documentElement.scrollWidth - d.documentElement.clientWidth,"
        "scripts: d.scripts.length, pictures: [...d.images].map(image => image.naturalWidth),"
        "labels: [...d.querySelectorAll('td.label')].map(cell => cell.innerText)}) }</script>"
    )
    flags = ["--headless", "--disable-gpu", "--no-first-run", "--disable-quic", "--no-proxy-server"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", *flags, "--dump-dom", frame.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown)[1]))
    assert (seen["spill"], seen["scripts"], seen["labels"][:4]) == (0, 0, AWKWARD)
    assert len(seen["pictures"]) == 2
    assert min(seen["pictures"]) > 0
