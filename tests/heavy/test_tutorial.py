"""The tutorial on fine-tuning, as it is written, on distilgpt2."""

from tests.test_docs import run_page


def test_the_limit_holds_on_fresh_text_and_most_of_the_gain_stays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/tutorial-fine-tuning.md", {})
    (free_losses, free_drifts), (losses, drifts) = names["free"], names["limited"]
    assert names["trainer"].drift() <= 0.05
    assert drifts[60] < 0.07 < free_drifts[60]  # sixteen texts leave a wide sampling error
    assert losses[0] - losses[60] > 0.8 * (free_losses[0] - free_losses[60])
    assert (tmp_path / "tutorial-fine-tuning.svg").exists()
