import csv
import json
import re

import pytest
import torch

from limpet.cli import training
from tests.cli.files import (
    SECRET,
    adapter_weights,
    answer_drift,
    answer_loss,
    chats,
    contents,
    pairs,
    write_lines,
)

pytestmark = pytest.mark.filterwarnings("ignore::limpet.errors.PulledBackWarning")

OPTIONS = ("--steps", 12, "--learning-rate", 0.01)


def assert_same_adapter(first, second):
    torch.testing.assert_close(adapter_weights(first), adapter_weights(second), rtol=0, atol=0)


def test_the_result_gains_within_the_limit_and_quotes_nothing(command, base, data, tmp_path, cache):
    keep = write_lines(tmp_path / "old@home.jsonl", chats("b c d"))
    out = tmp_path / "tuned"
    status, printed, err = command(
        "finetune", base, data, "--out", out, *OPTIONS, "--keep", f"<old>={keep}@0.02", "--json"
    )
    report = json.loads(printed)
    assert status == 0
    assert {name: kind["limit"] for name, kind in report["kinds"].items()} == {
        "documents": 0.05,
        "answers": 0.05,
        "answer starts": 0.05,
        "<old>": 0.02,
    }
    assert answer_drift(base, out, "b c d") < 0.02 * 1.5
    gain = answer_loss(base) - answer_loss(out)
    assert gain > 0.05
    assert float(re.search(r"Gain: (\S+)", err)[1]) == pytest.approx(gain, rel=0.5)

    assert {"report.html", "report.json", "README.md"} < {file.name for file in out.iterdir()}
    assert not [file for file in out.iterdir() if file.is_dir() or file.suffix == ".bin"]
    card = (out / "README.md").read_text()
    assert str(base) in card
    assert re.search(r"\| &#60;old&#62; \| 0\.0\d+ ± \S+ \| 0\.02 \|", card)
    assert "Step 12 of 12" in (out / "limpet.log").read_text()
    for content in (contents(out) | contents(cache)).values():
        assert SECRET.encode() not in content
        assert b"h h a" not in content


def test_a_killed_run_resumes_to_the_same_model_from_another_format(
    command, base, data, tmp_path, monkeypatch
):
    whole, out = tmp_path / "whole", tmp_path / "killed"
    assert command("finetune", base, data, "--out", whole, *OPTIONS)[0] == 0
    with (table := tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Prompt", "Completion"], *(pair.values() for pair in pairs())]
        csv.writer(file, delimiter=";").writerows(rows)
    arguments = ("finetune", base, table, "--out", out, *OPTIONS)

    def killed_while_saving(self, args, state, *rest, save=training._Progress.on_save, **kwargs):
        if state.global_step == 6:
            (out / ".limpet-unfinished/checkpoints/checkpoint-6/optimizer.pt").write_text("half")
            raise KeyboardInterrupt
        save(self, args, state, *rest, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(training._Progress, "on_save", killed_while_saving)
        assert command(*arguments)[0] == 130
    assert {file.name for file in out.iterdir()} == {".limpet-unfinished", "limpet.log"}
    assert not any(SECRET.encode() in content for content in contents(out).values())

    status, _, err = command(*arguments)
    assert (status, "--resume" in err) == (2, True)
    status, _, err = command(*arguments, "--resume", "--max-drift", 0.1)
    assert (status, "differs from this one in: max-drift." in err) == (2, True)
    status, _, err = command(*arguments, "--resume")
    assert (status, "Resuming from checkpoint-4" in err, "Step 4 " in err) == (0, True, False)
    assert_same_adapter(whole, out)


def test_a_second_run_counts_from_the_base_and_keeps_the_first_skill(
    command, base, adapter, data, tmp_path
):
    other, out = write_lines(tmp_path / "other.jsonl", chats("d d c")), tmp_path / "second"
    limits = ("--max-drift", 100, "--keep", f"first={data}@0.1", "--json")
    status, printed, _ = command("finetune", adapter, other, "--out", out, *OPTIONS, *limits)
    assert status == 0
    assert answer_loss(out, "d d c") < answer_loss(adapter, "d d c") - 0.05
    assert answer_drift(adapter, out) < 0.1 * 1.5 < answer_drift(base, out)
    reports = (printed, command("compare", out, "--json")[1])
    trained, compared = (json.loads(each)["kinds"]["answer starts"]["drift"] for each in reports)
    assert trained == pytest.approx(compared, rel=0.01)


def test_full_trains_a_whole_model_on_a_plain_text(command, base, tmp_path):
    (text := tmp_path / "book.txt").write_text(" ".join(p["prompt"] for p in pairs()))
    out = tmp_path / "tuned"
    options = ("--full", "--epochs", 2, "--learning-rate", 0.003, "--max-length", 12)
    status, printed, err = command("finetune", base, text, "--out", out, *options)
    assert status == 0
    assert "Training 9 steps of 4 on 18 examples" in err
    assert float(re.search(r"Gain: (\S+)", printed)[1]) > 0
    assert (out / "model.safetensors").exists()
    assert answer_drift(base, out) > 0
