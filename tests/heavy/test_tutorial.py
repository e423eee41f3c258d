"""The tutorial on fine-tuning, as it is written, on SmolLM2."""

from tests.cli.conftest import cache, command  # noqa: F401
from tests.test_docs import TUTORIAL, reported, run_the_tutorial


def test_each_step_does_what_the_page_says(tmp_path, monkeypatch, command):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    names = run_the_tutorial(TUTORIAL.read_text("utf-8"), command)
    assert [answer[:2] for answer in names["ask"]("free")] == ['{"'] * 3
    damage = reported("page")
    assert damage["answer starts"] == max(damage.values()) > 1
    for ticket, _, sky in names["answers"].values():
        assert ticket.startswith('{"category"')
        assert not sky.startswith(("{", "SELECT"))
    assert names["answers"]["week-2"][1].startswith("SELECT")
