import random
from pathlib import Path

import numpy as np
import pytest

from limpet.lab import read_experiment
from limpet.lab.sweeps.experiment_file import SHIPPED

FIXTURE = Path(__file__).parents[1] / "fixtures" / "experiment-format-1.toml"
SMALLEST = """benchmark = "permuted-digits"
methods = ["none", "ewc-exact"]
strengths = [1, 10, 1000]
seeds = [1, 2]
"""


@pytest.fixture
def read(tmp_path):
    def from_content(content, **overrides):
        path = tmp_path / "mon expérience.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_experiment(path, **overrides)

    return from_content


def test_an_experiment_of_format_1_opens():
    experiment = read_experiment(FIXTURE)
    none, plain, each = experiment.entries
    assert (experiment.title, experiment.run_count) == ("Deux tâches", 2 + 3 + 2)
    assert (none.strengths, plain.strengths, each.strengths) == ((0,), (1, 1000), (10,))
    assert (plain.settings.anchors, each.settings.anchors) == ("latest", "each")
    assert (each.name, each.settings.steps, each.seeds) == ("EWC, each anchor", 3, (1, 2))


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + SMALLEST,
        SMALLEST.replace("\n", "\r\n"),
        SMALLEST.upper(),
        SMALLEST.replace("1000", "1e3"),
        SMALLEST.replace("1, 10, 1000", "1_000, 10.0, 1, 1"),
        SMALLEST.replace("[1, 10, 1000]", '"1, 10, 1e3"').replace("[1, 2]", '"1-2"'),
        SMALLEST.replace("strengths", "strength").replace("methods", "method"),
        SMALLEST.replace("strengths = ", "strengths.EWC-exact = "),
        SMALLEST.replace("strengths = ", "method.ewc-exact.strengths = "),
        SMALLEST + "Batch-Size = 64",
    ],
)
def test_files_as_people_save_them_give_the_same_experiment(read, content):
    assert read(content) == read(SMALLEST)


@pytest.mark.parametrize(
    ("title", "shown"), [("", "permuted-digits"), (" 👨\u200d🔬", "👨\u200d🔬")]
)
def test_a_title_may_be_empty_or_in_any_script(read, title, shown):
    assert read(f"{SMALLEST}title = '{title}'").title == shown


def test_one_value_stands_for_a_list_of_one(read):
    (entry,) = read('benchmark="split-mnist"\nmethods="l2"\nstrengths=5\nseeds=3').entries
    assert [(run.strength, run.seed) for run in entry.final_runs(5)] == [(5, 3)]
    assert (entry.strengths, entry.tuning_runs) == ((5,), [])


def test_a_methods_table_beats_the_top_and_overrides_beat_both(read):
    content = SMALLEST + "epochs = 2\n[method.ewc-exact]\nsteps = 7\nseeds = 9"
    none, ewc = read(content).entries
    assert (none.settings.task_length, ewc.settings.task_length) == ("2 epochs", "7 steps")
    assert (none.seeds, ewc.seeds, ewc.tuning_seeds) == ((1, 2), (9,), (9,))
    (ewc,) = read(content, epochs="1", seeds="4-5,8", methods="ewc-exact").entries
    assert (ewc.settings.task_length, ewc.seeds) == ("1 epoch", (4, 5, 8))
    assert [each.name for each in read(content, method="none").entries] == ["none"]


def test_data_is_found_beside_the_file(read, tmp_path, blobs):
    np.savez(tmp_path / "mes données.npz", x=blobs[0], y=blobs[1])
    content = 'methods = "l2"\n[data]\nfile = "mes données.npz"\nclasses-per-task = 2'
    experiment = read(content)
    assert experiment.entries[0].settings.data == experiment.data.digest
    with pytest.raises(ValueError, match="only 2 tasks"):
        read(content, tasks=3)
    with pytest.raises(ValueError, match=r"seeds does not belong in \[data\]. Move it above"):
        read(content + "\nseeds = 1")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMALLEST + "epocs = 1", "Did you mean 'epochs'"),
        (SMALLEST + "[method.ewc-exact]\nancors = 'each'", "Did you mean 'anchors'"),
        (SMALLEST + "[method.l2]\nrate = 1", "'l2', which is not under methods"),
        (SMALLEST + "Seed = 3", "seeds is given twice"),
        (SMALLEST + "validation = 0", "validation must be above 0"),
        (SMALLEST + "retrain = True", "line 5.*'retrain = True'.*lower case"),
        (SMALLEST + "format = 2\nnovelty = 1", "format 2.*Upgrade"),
        (SMALLEST + "[data]\nfile = 'a.npz'", "in one way"),
        (SMALLEST + "title = '" + "x" * 81 + "'", "1 to 80"),
        (SMALLEST.replace("ewc-exact", "ewc-exakt"), "Did you mean 'ewc-exact'"),
        (SMALLEST.replace("digits", "digit"), "Did you mean 'permuted-digits'"),
        (SMALLEST.replace("[1, 10, 1000]", "[]"), "at least one"),
        (SMALLEST.replace("1000", "nan"), "strengths must be a finite"),
        (SMALLEST.replace("[1, 2]", "'1-4000000000'"), "1 to 20,000 seeds"),
        (SMALLEST.replace("[1, 2]", "'1-6000'"), "24,000 runs, past the limit of 20,000"),
        (SMALLEST.encode("utf-16"), "Save it as UTF-8"),
        pytest.param(SMALLEST + "#\n" * 40_000, "limit of 65,536 bytes", id="large"),
        pytest.param("a." * 3000 + "a = 1", "limit of 5,000 characters", id="long"),
        pytest.param("a = " + "[\n" * 3000, "nested too deeply", id="deep"),
        ("", "in one way"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_cause(read, content, message):
    with pytest.raises(ValueError, match=f"expérience.toml: .*{message}"):
        read(content)


def test_a_mangled_file_gives_an_experiment_or_a_clear_error(read):
    draws, lines = random.Random(0), FIXTURE.read_text(encoding="utf-8").splitlines()
    keys = [
        "format",
        "title",
        "benchmark",
        "data",
        "method",
        "methods",
        "strengths",
        "seeds",
        "device",
        "model",
        "steps",
    ]
    values = ["[]", "{}", "[[1]]", "{a=1}", "[{}]", "''", "true", "-1", "inf", "2020-01-01", "'é'"]
    outcomes = set()
    for _ in range(600):
        mangled, place = list(lines), draws.randrange(len(lines))
        key = draws.choice([lines[place].partition("=")[0], draws.choice(keys)])
        cut = lines[place][: draws.randrange(40)]
        mangled[place] = draws.choice([cut, *[f"{key} = {draws.choice(values)}"] * 3])
        try:
            outcomes.add(read("\n".join(mangled)).benchmark)
        except ValueError as error:
            outcomes.add(Path(str(error).partition(": ")[0]).name)
    assert outcomes == {"permuted-digits", "mon expérience.toml"}


def test_a_dry_run_counts_the_runs_of_a_shipped_experiment(command):
    options = ["--dry-run", "--set", "tuning_seeds=1", "--set", "seeds=1-3"]
    status, out, _ = command("sweep", "split-mnist", *options)
    assert (status, len(SHIPPED)) == (0, 5)
    assert f": {5 * 14 + 6 * 3} runs" in out
    assert "Did you mean 'split-mnist'" in command("sweep", "split-minst", "--dry-run")[2]


def test_ranges_and_arrays_are_lists():
    experiment = {"benchmark": "permuted-digits", "methods": "ewc-exact"}
    grids = {"seeds": range(3), "strengths": np.logspace(0, 2, 3)}
    (entry,) = read_experiment(experiment | grids).entries
    assert (entry.seeds, entry.strengths) == ((0, 1, 2), (1, 10, 100))
    with pytest.raises(ValueError, match="at most 100,000"):
        read_experiment(experiment | {"seeds": range(10**30)})


@pytest.mark.parametrize(
    ("strengths", "message"),
    [("1,000", "without commas"), ([1, 1e39], "less than or equal to 10{30}")],
)
def test_strengths_that_cannot_be_meant(read, strengths, message):
    with pytest.raises(ValueError, match=message):
        read(SMALLEST, strengths=strengths)


def test_a_newer_format_is_refused_in_any_case(read):
    with pytest.raises(ValueError, match="Upgrade limpet"):
        read("Format = 2\n" + SMALLEST)
