"""examples/language-model, on a tiny model and two made-up texts."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

EXAMPLE = Path(__file__).parents[2] / "examples/language-model"


def pretrained(tokens):
    config = transformers.LlamaConfig(
        vocab_size=4, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return model


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2, "d": 3}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("tiny")
    old = torch.tensor([4.0, 4, 1, 1]).multinomial(800, replacement=True)
    pretrained(old.view(-1, 8)).save_pretrained("tiny")
    Path("old.txt").write_text(" ".join("abcd"[token] for token in old), encoding="utf-8-sig")
    Path("new.txt").write_text("c d " * 200, encoding="utf-8")

    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLE / name), run_name="__main__")

    return run


@pytest.mark.parametrize("adapter", ["", "--lora 2"])
def test_the_penalty_holds_the_old_loss_down(script, adapter, capsys):
    texts = "--old old.txt --old-held-out old.txt --new new.txt --new-held-out new.txt"
    shared = f"--model tiny {texts} --length 8 --steps 20 --rate 0.01 --strength 1e4 {adapter}"
    losses = {}
    for method in ("none", "ewc"):
        script("finetune.py", f"{shared} --method {method} --record {method}.json")
        losses[method] = json.loads(Path(f"{method}.json").read_text(encoding="utf-8"))["losses"]
    (start, free), (held,) = losses["none"], losses["ewc"]
    assert free["new"] < start["new"]
    assert abs(held["old"] - start["old"]) < (free["old"] - start["old"]) / 2

    script("plot.py", "none.json ewc.json")
    assert "EWC: the old loss rises by" in capsys.readouterr().out
    assert "<svg" in Path("trade-off.svg").read_text(encoding="utf-8")


def test_the_rise_is_read_between_the_runs():
    least_rise = runpy.run_path(str(EXAMPLE / "plot.py"))["least_rise"]
    curve = [(1.0, 0.5, ""), (0.96, 0.3, ""), (0.92, 0.1, "")]
    assert least_rise(curve, 0.95) == pytest.approx(0.25)
    assert least_rise(curve, 0.5) == 0.1
