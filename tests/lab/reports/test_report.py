import csv
import html
import json
import re
import shutil
import subprocess

import pytest
from scipy.stats import ttest_rel

from limpet.lab import read_experiment, read_results, report, sweep
from limpet.lab.reports.departures import departures
from limpet.lab.reports.figures import FIGURES
from limpet.lab.reports.published import PUBLISHED
from limpet.lab.sweeps.folder import SweepFolder

ODD_NAMES = ["=1+1", r"_<script>$\x$ & 5%", "[../../été]"]
EXPERIMENT = {
    "title": "</title><i>#1",
    "benchmark": "split-mnist",
    "methods": ["none", "ewc-exact", *ODD_NAMES],
    "method": {name: {"method": "l2", "strengths": [0, 1]} for name in ODD_NAMES},
    "strengths": [1, 10, 100],
    "seeds": [1, 3],
    "steps": 20,
}
PROBE = """<script>addEventListener("load", () => { document.body.textContent = JSON.stringify({
  heading: document.querySelector("h1").textContent,
  rows: [...document.querySelectorAll("#results tbody tr")].map(
    row => [...row.cells].map(cell => cell.textContent)),
  drawn: [...document.images].map(image => image.naturalWidth > 0),
  scripts: document.scripts.length,
  fetched: performance.getEntriesByType("resource").length,
  overflows: [document.documentElement, ...document.querySelectorAll(".scrolls")].some(
    each => each.scrollWidth > each.clientWidth),
}) })</script>"""


@pytest.fixture
def swept(scripted, mnist_dir, tmp_path):
    def into_folder(experiment, **overrides):
        sweep(read_experiment(experiment, **overrides), tmp_path / "out", data_dir=mnist_dir)
        return tmp_path / "out"

    return into_folder


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_the_report_and_its_companions_agree_and_names_stay_text(swept, command, tmp_path):
    folder = swept(EXPERIMENT)
    assert command("report", folder)[0] == 0
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 4
    for words in ("77.00 ± 1.00", "99.12 ± 0.16", "20 steps a task", "As scripted.", "widen"):
        assert words in page
    assert not re.search("<script>|<i>|unfinished", page)

    summary, runs = rows(folder / "summary.csv"), rows(folder / "runs.csv")
    assert [row["name"] for row in summary] == ["none", "ewc-exact", "'=1+1", *ODD_NAMES[1:]]
    keys = ("strength", "final_accuracy", "final_accuracy_error", "seeds", "published_accuracy")
    assert [float(summary[1][key]) for key in keys] == pytest.approx([10, 77, 1, 2, 99.12])
    chosen = [row for row in runs if (row["name"], row["in_summary"]) == ("ewc-exact", "True")]
    assert (len(runs), [float(row["final_accuracy"]) for row in chosen]) == (20, [76, 78])

    table = (folder / "table.tex").read_text(encoding="utf-8")
    assert r"{ewc-exact} & $10$ & $77.00 \pm 1.00$ & 2 & $99.12 \pm 0.16$ \\" in table
    assert r"{\_\textless{}script\textgreater{}\$\textbackslash{}x\$ \& 5\%} &" in table
    assert "20 steps a task (published: 2,000 steps)" in table

    for name in FIGURES:
        pdf = (folder / "figures" / f"{name}.pdf").read_bytes()
        assert (pdf[:5], b"/Type3" in pdf) == (b"%PDF-", False)
    assert {path.name for path in tmp_path.iterdir()} == {"out", "données mnist"}


def test_paired_differences_and_their_intervals_stand_in_every_report(swept, command):
    folder = swept(EXPERIMENT, methods="none,ewc-exact", seeds="1-3")
    finals = {}
    for path in folder.glob("runs/*.json"):
        record = json.loads(path.read_text())
        settings = record["settings"]
        record["final_accuracy"] += settings["seed"] ** 2 * bool(settings["strength"])
        finals[settings["strength"], settings["seed"]] = record["final_accuracy"]
        path.write_text(json.dumps(record))
    ours, theirs = ([finals[strength, seed] for seed in (1, 2, 3)] for strength in (10, 0))
    low, high = ttest_rel(ours, theirs).confidence_interval()
    texts = [command("report", folder)[1]]
    texts += [(folder / name).read_text(encoding="utf-8") for name in ("report.html", "table.tex")]
    for text in texts:
        for words in (f"{low:.2f},", f"{high:.2f}]", "incremental", "Forgetting", "4.0 kB"):
            assert words in text
    (row,) = rows(folder / "differences.csv")
    assert [float(row["lower"]), float(row["upper"])] == pytest.approx([low, high])


def test_no_published_figure_stands_beside_fewer_tasks(swept):
    folder = swept(EXPERIMENT, methods="ewc-exact", tasks=2)
    report(folder)
    for name in ("report.html", "table.tex", "summary.csv"):
        assert "99.12" not in (folder / name).read_text(encoding="utf-8")


def test_the_figures_show_the_records(swept):
    methods = read_results(swept(EXPERIMENT)).methods
    figure = FIGURES["strength"](methods)
    assert [text.get_text() for text in figure.legends[0].get_texts()] == EXPERIMENT["methods"]
    validation, test = (axes.lines[1].get_xydata().tolist() for axes in figure.axes)
    assert (validation, test) == ([[0, 77], [1, 82], [2, 77]], [[0, 72], [1, 77], [2, 82]])
    assert [4, 99.0] in figure.axes[1].lines[-1].get_xydata().tolist()  # as published
    band = figure.axes[1].collections[0].get_paths()[0].vertices
    assert set(band[band[:, 0] == 1, 1].round(6)) == {76, 78}
    time, memory = (axes.containers[1][0] for axes in FIGURES["cost"](methods).axes)
    assert (time.get_xydata().tolist(), memory.get_xydata().tolist()) == ([[9, 77]], [[4000, 77]])


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_stands_alone_in_a_browser(swept, tmp_path):
    page = tmp_path / "alone.html"
    page.write_bytes(report(swept(EXPERIMENT)).read_bytes() + PROBE.encode())
    browser = [
        *[
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
        ],
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--no-proxy-server",
        "--window-size=1200,800",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    dom = subprocess.run(
        [*browser, "--dump-dom", page.as_uri()], capture_output=True, check=True, timeout=300
    ).stdout.decode()
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    assert [row[0] for row in seen["rows"]] == EXPERIMENT["methods"]
    assert seen["rows"][1][:4] == ["ewc-exact", "10", "77.00 ± 1.00", "2"]
    assert (seen["heading"], seen["drawn"]) == (EXPERIMENT["title"], [True] * 4)
    assert (seen["scripts"], seen["fetched"], seen["overflows"]) == (1, 0, False)


def test_a_sweep_that_has_only_begun_has_a_report(tmp_path):
    SweepFolder(tmp_path).write_experiment(read_experiment(EXPERIMENT))
    page = report(tmp_path).read_text(encoding="utf-8")
    assert "20 of its\n20 runs have no record" in page
    assert ("<img" in page, len(rows(tmp_path / "summary.csv"))) == (False, 5)


def test_an_unfinished_sweep_says_what_is_missing(swept, scripted):
    scripted.fails = lambda run: run.seed == 3 and run.method != "none"
    scripted.diverges = lambda run: run.method == "none" or run.strength == 100
    page = report(swept(EXPERIMENT, methods="none,ewc-exact")).read_text(encoding="utf-8")
    for words in ("3 of its", "provisional", "<td>76.00</td>", "<td>diverged"):
        assert words in page
    assert "A run failed: RuntimeError: out of &lt;luck&gt;" in page


def test_a_folder_without_a_sweep_is_one_error(command, tmp_path):
    status, _, err = command("report", tmp_path)
    assert (status, "holds no experiment.json" in err) == (1, True)


def test_every_departure_is_labelled(swept):
    cheap = {"methods": "ewc-exact", "strengths": "1,10,30", "tuning_seeds": 1, "seeds": "1-3"}
    changes = {"tasks": 2, "epochs": 1, "max_examples": 99, "retrain": False}
    (method,) = read_results(swept("split-mnist", **cheap, **changes)).methods
    assert departures(method) == [
        "1 epoch a task (published: 2,000 steps)",
        "tasks = 2 (published: 5)",
        "max_examples = 99 (published: all examples)",
        "10% of the training data held out",
        "3 seeds (published: 30)",
        "2 of the 14 published strengths tried",
        "strength chosen on 1 seed",
    ]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_shipped_experiments_keep_to_the_published_protocol(swept, name, monkeypatch):
    monkeypatch.setattr("limpet.lab.sweeps.sweeping._check_context", lambda *_: None)
    table, entries = PUBLISHED[name], read_experiment(name).entries
    assert all(
        len(entry.tuning_seeds) == len(entry.seeds) == (table.seeds or 5) for entry in entries
    )
    results = read_results(swept(name, seeds=1))
    assert table.accuracy.keys() <= {entry.name for entry in entries}
    for method in results.methods:
        allowed = ("1 seed (", "strength chosen on 1 seed", "training softmax over")
        scaled = method.entry.settings.method == "hf-momentum" and "unscaled" not in method.name
        others = [each for each in departures(method) if not each.startswith(allowed)]
        assert others == (["normalize = true (published: false)"] if scaled else [])
