import pytest

from limpet.lab import read_experiment

ROWS = {
    "benchmark": "permuted-digits",
    "methods": ["none", "replay", "EWC, all classes"],
    "method": {"EWC, all classes": {"method": "ewc-exact", "strengths": [1, 2]}},
}


@pytest.mark.parametrize(
    ("key", "value"),
    [("Batch-Size", 7), ("batch size", 7), ("seed", 3), ("STRENGTH", 5), ("Buffer-Size", 9)],
)
def test_a_key_means_the_same_in_a_file_and_in_set(command, scripted, tmp_path, key, value):
    head = 'benchmark = "permuted-digits"\nmethods = ["l2", "replay"]\n'
    (tmp_path / "plain.toml").write_text(head)
    (tmp_path / "keyed.toml").write_text(f'{head}"{key}" = {value}')
    command("sweep", tmp_path / "plain.toml", "--out", tmp_path / "a")
    command("sweep", tmp_path / "keyed.toml", "--out", tmp_path / "b")
    command("sweep", tmp_path / "plain.toml", "--out", tmp_path / "c", "--set", f"{key}={value}")
    plain, in_file, in_set = (scripted.runs[first : first + 2] for first in (0, 2, 4))
    assert plain != in_file == in_set


@pytest.mark.parametrize(
    ("typed", "rows"),
    [
        ("ewc, all classes", ["EWC, all classes"]),
        ("none,EWC,all classes,si", ["none", "EWC, all classes", "si"]),
        ('["EWC, all classes", "none"]', ["EWC, all classes", "none"]),
    ],
)
def test_methods_can_name_any_row(typed, rows):
    assert [entry.name for entry in read_experiment(ROWS, methods=typed).entries] == rows


def test_a_key_with_dots_reaches_one_row():
    overrides = {"method.replay.buffer-size": "9", "strengths.EWC, all classes": "3,4"}
    _, replay, ewc = read_experiment(ROWS, **overrides).entries
    assert (replay.settings.options, ewc.strengths) == ((("buffer_size", 9),), (3, 4))
