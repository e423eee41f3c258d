"""`limpet merge`, on folders that plain PEFT and Transformers wrote and then load."""

import json
import shutil
from itertools import product

import peft
import pytest
import torch
import transformers
from torch.distributions import Categorical, kl_divergence

from limpet.cli import experts, models
from tests.cli.files import write_lines
from tests.integrations import tiny_language as tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TASKS = {"first": ("ab", "c c c"), "second": ("ef", "g h g")}
load_whole = transformers.AutoModelForCausalLM.from_pretrained


def rows(task):
    words, answer = TASKS[task]
    prompts = map(" ".join, product(words, repeat=5))
    return [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        for prompt in prompts
    ]


def loss(model, task):
    """On the answers and their end token."""
    ids = tiny.tokenizer(chat=True).apply_chat_template(rows(task), return_tensors="pt").input_ids
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 4, -100)
    return model(input_ids=ids, labels=labels).loss


def load(folder, base):
    if (folder / "adapter_config.json").exists():
        return peft.PeftModel.from_pretrained(load_whole(base), folder).eval()
    return load_whole(folder)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """For each task an adapter, the same as a whole model, and the data."""
    folder = tmp_path_factory.mktemp("tuned") / "rate=0.01"
    for rank, task in enumerate(TASKS, 2):
        torch.manual_seed(rank)
        config = peft.LoraConfig(r=rank, target_modules="all-linear")
        model = peft.get_peft_model(load_whole(base), config)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(20):
            optimizer.zero_grad()
            loss(model, task).backward()
            optimizer.step()
        model.save_pretrained(folder / task)
        model.merge_and_unload().save_pretrained(folder / f"whole-{task}")
        write_lines(folder / f"{task}.jsonl", [{"messages": row} for row in rows(task)])
    return folder


def pairs(tuned, *names):
    return [f"{tuned / name}={tuned / task}.jsonl" for name, task in zip(names, TASKS, strict=True)]


@pytest.mark.parametrize("second", ["second", "whole-second"])
def test_the_result_loads_does_both_tasks_and_keeps_the_limit(
    command, base, tuned, second, tmp_path
):
    old = torch.tensor([7, 11])[torch.randint(2, (400, 8))]
    lines = [{"text": " ".join(tiny.WORDS[i] for i in row)} for row in old[:200]]
    keep = f"old={write_lines(tmp_path / 'old.jsonl', lines)}@0.05"
    options = ["--out", tmp_path / "out", "--max-drift", 5, "--keep", keep, "--json"]
    status, printed, errors = command("merge", *pairs(tuned, "first", second), *options)
    assert status == 0, errors
    report = json.loads(printed)
    assert report["gains"] == json.loads((tmp_path / "out/report.json").read_text())["gains"]
    assert (tmp_path / "out/adapter_config.json").exists() == (second == "second")

    original, model = load_whole(base), load(tmp_path / "out", base)
    for name, task in zip(["first", second], TASKS, strict=True):
        before, alone, after = (loss(m, task) for m in (original, load(tuned / name, base), model))
        share = ((before - after) / (before - alone)).item()
        assert share > 0.7
        assert report["gains"][name]["share"] == pytest.approx(share, abs=0.1)
    drifts = [
        kl_divergence(*(Categorical(logits=m(old[200:]).logits) for m in (original, each))).mean()
        for each in (model, load(tuned / "first", base))
    ]
    assert drifts[0] < 1.3 * 0.05 < drifts[1] / 2


LORA = {"r": 2, "target_modules": ["q_proj", "up_proj"]}


@pytest.mark.parametrize(
    ("options", "is_adapter"),
    [
        ({"use_rslora": True, "lora_alpha": 5, "target_modules": r".*\.(q|v)_proj"}, True),
        ({"rank_pattern": {"up_proj": 5}, "alpha_pattern": {"q_proj": 3}}, True),
        ({"use_dora": True}, False),
        ({"init_lora_weights": "pissa"}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["lm_head", "norm"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"trainable_token_indices": [4, 5]}, False),
    ],
    ids=str,
)
def test_each_experts_weights_give_what_peft_gives(options, is_adapter, tmp_path):
    tied = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**tiny.model().config.to_dict() | {"tie_word_embeddings": True})
    )
    tied.save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    folders = [tmp_path / "plain", tmp_path / "other"]
    for folder, config in zip(folders, [LORA, LORA | options], strict=True):
        model = peft.get_peft_model(load_whole(base), peft.LoraConfig(**config))
        for parameter in model.parameters():
            parameter.data += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
        model.save_pretrained(folder)

    sources = experts.find(list(map(str, folders)), None)
    model, reference, origins, weights = experts.load(sources, models.placement("cpu", "float32"))
    assert (reference is None) == is_adapter
    ids = torch.arange(12)[None]
    for folder, own in zip([*folders, base], [*weights, {}], strict=True):
        for weight, origin in origins:
            weight.data.copy_(own.get(weight, origin))
        model.save_pretrained(out := tmp_path / f"saved-{folder.name}")
        expected = load(folder, base)(ids).logits
        torch.testing.assert_close(load(out, base)(ids).logits, expected, rtol=0, atol=1e-4)


def test_bad_input_names_its_cause_and_writes_no_model(command, base, tuned, tmp_path):
    first, second = pairs(tuned, "first", "second")
    moved = shutil.copytree(tuned / "second", tmp_path / "moved")
    config = json.loads((moved / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(shutil.copytree(base, tmp_path / "other base"))
    (moved / "adapter_config.json").write_text(json.dumps(config))
    tiny.model(context=24, width=8).save_pretrained(tmp_path / "narrow")
    tiny.tokenizer().save_pretrained(shutil.copytree(tuned / "second", tmp_path / "no template"))
    data = tuned / "second.jsonl"
    for arguments, words in [
        ([first], "two experts"),
        ([first, "second"], "TUNED=DATA"),
        ([first, first], "given twice"),
        ([first, f"{tuned / 'second'}={tmp_path / 'missing.jsonl'}"], "missing.jsonl"),
        ([first, f"{moved}={data}"], "need one base"),
        ([first, f"{tmp_path / 'narrow'}={data}"], "other names or shapes"),
        ([first, f"{tmp_path / 'no template'}={data}"], "chat template"),
        (pairs(tuned, "whole-first", "whole-second"), "--base"),
        ([first, second, "--out", tuned / "first"], "first"),
    ]:
        status, _, errors = command("merge", "--out", tmp_path / "out", *arguments)
        assert (status, words in errors) == (2, True), errors
        assert not list(tmp_path.glob("out/*.safetensors"))
