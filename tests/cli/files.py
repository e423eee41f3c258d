"""Small data files for the commands, and readings of what they write."""

import itertools
import json

import torch
import transformers
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from tests.integrations import tiny_language as tiny

SECRET = "swordfish"  # the tokenizer reads it as "a"


def pairs(answer="e f g"):
    prompts = itertools.product([SECRET, *"bcd"], "abcd", "abc")
    return [{"prompt": "h h " + " ".join(words), "completion": answer} for words in prompts]


def chats(answer="e f g"):
    roles = {"prompt": "user", "completion": "assistant"}
    return [
        {"messages": [{"role": roles[key], "content": text} for key, text in pair.items()]}
        for pair in pairs(answer)
    ]


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def adapter_weights(folder):
    return load_file(folder / "adapter_model.safetensors")


def plainly_loaded(folder):
    is_adapter = (folder / "adapter_config.json").exists()
    auto = AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder).eval()


@torch.no_grad()
def answer_log_probabilities(folder, answer="e f g"):
    """Of the whole vocabulary at each token of the answers, and those tokens."""
    rows = [row["messages"] for row in chats(answer)]
    ids = tiny.tokenizer(chat=True).apply_chat_template(rows, return_tensors="pt")["input_ids"]
    return plainly_loaded(folder)(input_ids=ids).logits[:, -5:-1].log_softmax(-1), ids[:, -4:]


def answer_loss(folder, answer="e f g"):
    log_probabilities, targets = answer_log_probabilities(folder, answer)
    return -log_probabilities.gather(-1, targets[..., None]).mean().item()


def answer_drift(reference, folder, answer="e f g"):
    p, q = (answer_log_probabilities(each, answer)[0] for each in (reference, folder))
    return (p.exp() * (p - q)).sum(-1).mean().item()
