import sys

import pytest

from limpet import cli
from tests.cli.files import chats, write_lines
from tests.integrations import tiny_language as tiny


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "cache of the commands"
    monkeypatch.setenv("LIMPET_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    """So that results do not depend on the processor."""
    monkeypatch.setattr("limpet.cli.models._is_fast_in_bfloat16", lambda device: False)


@pytest.fixture
def command(monkeypatch, capfd):
    """Runs the command line. Gives its exit status, standard output and standard error."""

    def invoke(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["limpet", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capfd.readouterr()

    return invoke


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny.model(context=24, width=16).save_pretrained(folder)
    tiny.tokenizer(chat=True).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("data") / "chats.jsonl", chats())


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, base):
    """Trained on `data` by plain PEFT, with no limit."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", r=4))
    rows = [row["messages"] for row in chats()]
    ids = tiny.tokenizer(chat=True).apply_chat_template(rows, return_tensors="pt")["input_ids"]
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(20):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("adapter")
    model.save_pretrained(folder)
    return folder
