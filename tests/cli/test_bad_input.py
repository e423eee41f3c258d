"""Bad input gives one clear error and status 2, and changes nothing on disk."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from filelock import FileLock
from safetensors.torch import save_file

from tests.cli.files import adapter_weights, contents
from tests.integrations import tiny_language as tiny


@pytest.fixture
def refused(command, tmp_path):
    def check(*arguments):
        before = contents(tmp_path)
        status, out, err = command(*arguments, "--json")
        assert (status, out) == (2, ""), err
        assert "Traceback" not in err
        assert contents(tmp_path) == before
        return " ".join(err.replace("│", " ").split())

    return check


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--max-drift nan", "a number above 0"),
        ("--steps 0", "--steps"),
        ("--steps 1 --epochs 1", "not both"),
        ("--full --lora-rank 2", "takes no --lora-rank"),
        ("--keep french", "NAME=FILE"),
        ("--keep a={data} --keep a={data}", "each name once"),
        ("--keep a={data}@-1", "a number above 0"),
        ("--keep a={data}.lost", "There is no file"),
        ("--keep french=@0.1", "french"),
        ("--device abacus", "'abacus' can't be used"),
        ("--max-length 4", "Raise --max-length"),
    ],
)
def test_a_bad_option(refused, base, data, tmp_path, options, message):
    options = [word.format(data=data) for word in options.split()]
    assert message in refused("finetune", base, data, "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_a_missing_package_gives_the_line_that_installs_it(refused, base, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert 'pip install ".[quantization]"' in refused("compare", base, "--load-in-4bit")
    monkeypatch.setitem(sys.modules, "peft", None)
    assert 'pip install ".[transformers]"' in refused("compare", base)


def test_out_is_never_a_result_an_input_or_in_use(refused, adapter, data, tmp_path):
    tuned = shutil.copytree(adapter, tmp_path / "tuned")
    assert "never overwritten" in refused("repair", adapter, data, "--out", tuned)
    assert "never overwritten" in refused("finetune", adapter, data, "--out", tuned, "--resume")
    assert "never changed" in refused("repair", tuned, data, "--out", tuned / "repaired")
    assert "is a file" in refused("compare", adapter, "--out", tuned / "README.md")
    (tmp_path / "busy/.limpet-unfinished").mkdir(parents=True)
    with FileLock(tmp_path / "busy/.limpet-unfinished/lock"):
        assert "Another run" in refused("compare", adapter, "--out", tmp_path / "busy")
    assert "unfinished run" in refused("compare", tmp_path / "busy")


def test_a_pickle_is_never_read(refused, base, adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    for folder, name in ((adapter, "adapter_model"), (base, "pytorch_model")):
        copy = shutil.copytree(folder, tmp_path / name, ignore=lambda *_: ["model.safetensors"])
        (copy / "adapter_model.safetensors").unlink(missing_ok=True)
        torch.save({}, copy / f"{name}.bin")
        assert "safetensors" in refused("compare", copy, "--base", base)


def test_a_model_that_is_missing_damaged_or_without_a_base(refused, base, adapter, tmp_path):
    assert "no model folder" in refused("compare", tmp_path / "lost")
    assert "Could not load" in refused("compare", tmp_path)
    assert "--base" in refused("compare", base)
    tuned = shutil.copytree(adapter, tmp_path / "tuned")
    weights = adapter_weights(tuned)
    for damaged in (dict(list(weights.items())[1:]), weights | {"x.lora_A.weight": torch.ones(1)}):
        save_file(damaged, tmp_path / "damaged")
        (tmp_path / "damaged").replace(tuned / "adapter_model.safetensors")
        assert "does not fit" in refused("compare", tuned)
    (tuned / "adapter_model.safetensors").write_text("half")
    assert "Could not load" in refused("compare", tuned)
    config = json.loads((tuned / "adapter_config.json").read_text())
    moved = config | {"base_model_name_or_path": str(tmp_path / "lost")}
    (tuned / "adapter_config.json").write_text(json.dumps(moved))
    assert "--base" in refused("compare", tuned)


@pytest.mark.parametrize("change", ["wider", "deeper", "gpt2", "encoder"])
def test_another_architecture(refused, base, adapter, tmp_path, change):
    config = transformers.AutoConfig.from_pretrained(base, num_hidden_layers=2)
    small = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    make = {
        "wider": lambda: tiny.model(width=32),
        "deeper": lambda: transformers.LlamaForCausalLM(config),
        "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**small)),
        "encoder": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**small)),
    }
    make[change]().save_pretrained(tmp_path)
    tiny.tokenizer(chat=True).save_pretrained(tmp_path)
    for tuned in [base] if change == "deeper" else [base, adapter]:
        assert "architecture" in refused("compare", tuned, "--base", tmp_path)


def test_another_tokenizer(refused, base, tmp_path, monkeypatch):
    other = shutil.copytree(base, tmp_path / "other")
    monkeypatch.setattr(tiny, "WORDS", [*tiny.WORDS[:4], *"hgfedcba"])
    tiny.tokenizer(chat=True).save_pretrained(other)
    assert "another tokenizer" in refused("compare", other, "--base", base)
