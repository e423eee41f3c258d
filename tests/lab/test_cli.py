import json
import re
import subprocess
import sys

import pytest

from limpet.lab import resolve, run
from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.demo import demo_page
from limpet.lab.methods import METHODS


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_help_and_list_do_not_import_torch(argument):
    script = (
        "import sys; from limpet.cli import app; app(standalone_mode=False); "
        "assert not {'torch', 'numpy', 'matplotlib'} & sys.modules.keys()"
    )
    result = subprocess.run([sys.executable, "-c", script, argument], capture_output=True)
    assert result.returncode == 0, result.stderr


def test_list_names_everything(command):
    _, out, _ = command("list")
    assert {*BENCHMARKS, *METHODS} <= set(out.split())


def test_json_is_alone_on_standard_output(command, mnist_dir, monkeypatch, tuned):
    monkeypatch.setenv("LIMPET_DATA_DIR", str(mnist_dir))
    options = "--method l2 --steps 2 --hidden 8,8 --set batch-size=4 --set damping=1,2,3 --json"
    status, out, err = command("run", "disjoint-mnist", *options.split())
    record = json.loads(out)
    assert (status, record["format"], record["strength_source"]) == (0, 1, "guess")
    assert (record["settings"]["batch_size"], record["settings"]["damping"]) == (4, [1, 2, 3])
    assert "a guess" in err


def test_the_table_names_the_scenario_and_its_baseline(command, mnist_dir):
    status, out, _ = command("run", "single-head-mnist", "--steps", 2, "--data-dir", mnist_dir)
    assert status == 0
    for words in ("class-incremental", "current classes", "about 20%", "task 5"):
        assert words in out


@pytest.mark.parametrize("tasks", [2, 12])
def test_a_diverged_run_says_so(command, tasks):
    options = f"--method l2 --strength 1e15 --steps 9 --tasks {tasks} --set optimizer=sgd"
    status, out, _ = command("run", "permuted-digits", *options.split())
    assert status == 0
    assert "Diverged. Task 2" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("split-minst", "Did you mean 'split-mnist'"),
        ("split-mnist --method ewc-exakt", "Did you mean 'ewc-exact'"),
        ("split-mnist --strength -1", "strength must be"),
        ("split-mnist --set rate", "KEY=VALUE"),
        ("split-mnist --set rate=[/red]", "found '[/red]'"),
        ("split-mnist --seed 1 --set seed=2", "Give it once"),
        ("split-mnist --tasks 6", "only 5 tasks"),
        ("split-mnist --device abacus", "'abacus' can't be used"),
        ("split-mnist --device cuda:99", "'cuda:99' can't be used"),
        ("split-cifar10", "Found no data_batch_1.bin"),
        ("split-mnist --method kronecker-merged --set anchors=each", "anchors"),
    ],
)
def test_bad_input_is_one_clear_error(command, mnist_dir, arguments, message):
    status, out, err = command("run", *arguments.split(), "--data-dir", mnist_dir, "--json")
    assert (status, out) == (1, "")
    assert message in err.partition("Error: ")[2]


def test_the_demo_shows_the_penalties_keeping_more(command, tmp_path):
    status, out, _ = command("demo", "--out", tmp_path / "demo")
    page = (tmp_path / "demo" / "report.html").read_text(encoding="utf-8")
    none, ewc, kronecker = map(float, re.findall(r"<td>([\d.]+)%</td>", page))
    assert status == 0
    assert "kronecker-merged" in out
    assert none + 5 < ewc < kronecker - 10
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 2


def test_names_stay_text_in_the_page():
    record = run(resolve("permuted-digits", "none", tasks=2, steps=1))
    page = demo_page({r"<script>$\broken$": record})
    assert "<script>" not in page
    assert r"&lt;script&gt;$\broken$" in page
