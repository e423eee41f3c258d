import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

from limpet.cli import models
from tests.cli.files import (
    adapter_weights,
    answer_drift,
    answer_loss,
    contents,
    plainly_loaded,
)
from tests.integrations import tiny_language as tiny


@pytest.fixture(params=["adapter", "whole model"])
def tuned(request, base, adapter, tmp_path):
    """Its folder, and the options that name its base."""
    if request.param == "adapter":
        return adapter, ()
    plainly_loaded(adapter).merge_and_unload().save_pretrained(tmp_path / "whole")
    return tmp_path / "whole", ("--base", base)


def test_compare_measures_the_drift_and_quotes_examples(command, tuned, base, data, tmp_path):
    folder, options = tuned
    status, out, _ = command(
        "compare", folder, *options, "--keep", f"task={data}", "--out", tmp_path / "page", "--json"
    )
    task = json.loads(out)["kinds"]["task"]
    assert (status, task["limit"]) == (0, None)
    assert task["drift"] == pytest.approx(answer_drift(base, folder), rel=0.1)
    assert task["loss_change"] == pytest.approx(answer_loss(folder) - answer_loss(base), rel=0.1)
    assert task["worst"]
    assert json.loads((tmp_path / "page/report.json").read_text()) == json.loads(out)
    assert "task" in (tmp_path / "page/report.html").read_text()


def test_repair_passes_the_gate_that_the_tuned_model_fails(command, tuned, base, data, tmp_path):
    folder, options = tuned
    out, before = tmp_path / "repaired", contents(folder)
    status, printed, _ = command("compare", folder, *options, "--max-drift", 0.05)
    assert (status, "answer starts" in printed) == (1, True)
    assert command("repair", folder, data, "--out", out, *options)[0] == 0
    assert command("compare", out, *options, "--max-drift", 0.05)[0] == 0
    assert answer_loss(out) < answer_loss(base) - 0.05
    assert (out / "adapter_config.json").exists() == (not options)
    assert "h h " not in (out / "report.html").read_text() + (out / "report.json").read_text()
    assert contents(folder) == before


def test_an_adapter_within_the_limit_comes_back_unchanged(command, adapter, data, tmp_path):
    assert command("repair", adapter, data, "--out", tmp_path, "--max-drift", 100)[0] == 0
    torch.testing.assert_close(adapter_weights(tmp_path), adapter_weights(adapter), rtol=0, atol=0)


def test_a_whole_model_is_not_rounded_to_bfloat16(tuned, base, monkeypatch):
    monkeypatch.setattr(models, "_is_fast_in_bfloat16", lambda device: True)
    source = models.find(str(tuned[0]), str(base))
    model = models.load(source, models.placement("cpu", "auto"))
    assert model.dtype == (torch.bfloat16 if source.adapter else torch.float32)


def test_compare_takes_an_adapter_with_added_tokens(command, base, tmp_path):
    tokenizer, model = tiny.tokenizer(chat=True), plainly_loaded(base)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    model.resize_token_embeddings(len(tokenizer))
    for each in (tokenizer, get_peft_model(model, LoraConfig(init_lora_weights=False))):
        each.save_pretrained(tmp_path)
    status, out, _ = command("compare", tmp_path, "--json")
    assert (status, json.loads(out)["drift"] > 0) == (0, True)


def test_a_crash_is_not_read_as_a_kind_over_its_limit(command, adapter, monkeypatch, tmp_path):
    monkeypatch.setattr(models, "load", lambda *args: 1 / 0)
    status, out, err = command("compare", adapter, "--out", tmp_path / "page", "--json")
    assert (status, out, "ZeroDivisionError" in err) == (3, "", True)
    assert not (tmp_path / "page").exists()
