from limpet.lab import sweep

FIRST = {"benchmark": "permuted-digits", "methods": "none"}


def test_a_second_experiment_says_so_and_keeps_the_first(scripted, tmp_path, capsys):
    for _ in range(2):
        sweep(FIRST, tmp_path)
    first = (tmp_path / "experiment.json").read_bytes()
    assert "another experiment" not in capsys.readouterr().err
    assert sweep(FIRST | {"methods": "l2"}, tmp_path)["l2"].missing == 0
    assert "kept as experiment-1.json" in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.glob("experiment-*")] == [first]


def test_a_start_clears_up_after_a_kill(scripted, tmp_path):
    (tmp_path / "runs").mkdir()
    for name in (".limpet-0a.partial", "runs/.none_0_seed0.json.77.partial"):
        (tmp_path / name).touch()
    sweep(FIRST, tmp_path)
    assert list(tmp_path.rglob("*.partial")) == []
