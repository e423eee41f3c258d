import pytest

EXPERIMENT = 'benchmark = "split-mnist"\nmethods = ["none", "kronecker-merged"]\nhidden = 8\n'


@pytest.fixture
def dry_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "it.toml").write_text(EXPERIMENT)
    return lambda *options: command("sweep", "it.toml", "--dry-run", *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set tasks=6", "only 5 tasks"),
        ("--set anchors=each", "(For the method kronecker-merged.)"),
        ("--set validation=1e-9", "holds out 0"),
        ("--set benchmark=split-cifar10", "Found no data_batch_1.bin"),
        ("--device abacus", "'abacus' can't be used"),
        ("--workers 0", "workers must be"),
        ("--out it.toml/inside", "no folder that can be written"),
    ],
)
def test_it_refuses_what_a_run_would_refuse_at_once(dry_run, mnist_dir, options, message):
    status, _, err = dry_run("--data-dir", mnist_dir, *options.split())
    assert status == 1
    assert message in err


def test_it_writes_nothing(dry_run, mnist_dir, tmp_path):
    before = set(tmp_path.rglob("*"))
    status, out, _ = dry_run("--data-dir", mnist_dir, "--out", "out")
    assert (status, set(tmp_path.rglob("*"))) == (0, before)
    assert "0 runs done, 2 to do" in out
