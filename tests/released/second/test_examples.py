"""Programs that follow the second release's docs still run. Today's pages hold the rest."""

from tests.pages import run_page
from tests.released.second.penalties import FILES


def test_the_page_on_trainers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(FILES / "trainers.md", {})
    assert names["callback"].drift() <= 0.05
    assert names["budget"].drift() <= 0.05


def test_the_page_on_extending():
    assert run_page(FILES / "extending.md", {})["penalty"].tasks == 1
