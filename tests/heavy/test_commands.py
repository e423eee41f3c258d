"""The commands on SmolLM2, beside plain TRL and PEFT, on a 4-bit base, and in two processes."""

import itertools
import json
import random
import socket
import subprocess
import sys

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig

from tests.cli.conftest import adapter, base, cache, command, data  # noqa: F401
from tests.cli.files import answer_loss, plainly_loaded, write_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Model-written.
PROBLEMS = {
    "billing": ["I was charged twice for the {}.", "Please refund my {}."],
    "shipping": ["My {} never arrived.", "The {} went to the wrong address."],
    "defect": ["The {} will not switch on.", "My {} crashes every hour."],
}
URGENCY = {"high": ["This is urgent!", "I need help today."], "low": ["No hurry.", "It can wait."]}
PRODUCTS = ["kettle", "router", "camera", "tablet", "speaker", "printer", "watch", "scanner"]
REQUESTS = [
    "What is the capital of Australia?",
    "Suggest a name for a grey cat.",
    "How do I boil an egg?",
    "Write one line about autumn.",
    "Why is the sky blue?",
    "Give me a tip for sleeping well.",
]


def tickets():
    rows = [
        {
            "prompt": [{"role": "user", "content": f"Ticket: {problem.format(product)} {plea}"}],
            "completion": [
                {"role": "assistant", "content": json.dumps({"category": kind, "priority": level})}
            ],
        }
        for kind, level, product in itertools.product(PROBLEMS, URGENCY, PRODUCTS)
        for problem, plea in itertools.product(PROBLEMS[kind], URGENCY[level])
    ]
    random.Random(0).shuffle(rows)
    return rows[12:], [row["prompt"][0]["content"] for row in rows[:12]]


def limpet(*arguments):
    line = [sys.executable, "-m", "limpet", *map(str, arguments), "--json"]
    result = subprocess.run(line, stdout=subprocess.PIPE, text=True)
    return result.returncode, json.loads(result.stdout)


def share_in_json(folder, requests):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    chats = [[{"role": "user", "content": request}] for request in requests]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    answers = plainly_loaded(folder).generate(**inputs, max_new_tokens=3, do_sample=False)
    texts = tokenizer.batch_decode(answers[:, inputs["input_ids"].shape[1] :])
    return sum(text.startswith('{"') for text in texts) / len(texts)


def test_compare_shows_what_trl_forgot_and_repair_mends_it(tmp_path):
    rows, unseen = tickets()
    free, repaired = tmp_path / "free", tmp_path / "repaired"
    settings = {"max_steps": 40, "learning_rate": 1e-3, "per_device_train_batch_size": 4}
    trainer = trl.SFTTrainer(
        MODEL,
        trl.SFTConfig(
            str(free),
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            **settings,
        ),
        train_dataset=datasets.Dataset.from_list(rows),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    assert share_in_json(free, REQUESTS) > 0.5

    status, report = limpet("compare", free, "--max-drift", 0.05, "--out", tmp_path / "page")
    assert status == 1
    assert report["kinds"]["answer starts"]["drift"] > 1
    assert "category" in (tmp_path / "page/report.html").read_text()

    file = write_lines(tmp_path / "tickets.jsonl", rows)
    assert limpet("repair", free, file, "--out", repaired)[0] == 0
    assert limpet("compare", repaired, "--max-drift", 0.05)[0] == 0
    assert (share_in_json(repaired, REQUESTS), share_in_json(repaired, unseen)) == (0, 1)


def test_finetune_gives_an_adapter_that_plain_peft_loads(tmp_path):
    rows, unseen = tickets()
    chats = [{"messages": row["prompt"] + row["completion"]} for row in rows]
    file, tuned = write_lines(tmp_path / "chats.jsonl", chats), tmp_path / "tuned"
    status, report = limpet("finetune", MODEL, file, "--out", tuned, "--steps", 60)
    assert (status, report["within_limit"]) == (0, True)
    assert (share_in_json(tuned, REQUESTS), share_in_json(tuned, unseen)) == (0, 1)


@pytest.mark.parametrize("name", ["finetune", "repair"])
def test_a_4bit_base(command, base, adapter, data, tmp_path, name):  # noqa: F811
    given = (base, "--steps", 12, "--learning-rate", 0.01) if name == "finetune" else (adapter,)
    status, _, err = command(name, *given, data, "--out", tmp_path, "--load-in-4bit")
    assert status == 0, err
    assert command("compare", tmp_path, "--load-in-4bit", "--max-drift", 0.05)[0] == 0
    assert answer_loss(tmp_path) < answer_loss(base)


def test_compare_takes_a_quantised_copy(command, base, tmp_path):  # noqa: F811
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, device_map="cpu"
    ).save_pretrained(tmp_path)
    status, out, _ = command("compare", tmp_path, "--base", base, "--json")
    assert status == 0
    assert 1e-5 < json.loads(out)["kinds"]["documents"]["drift"] < 0.1


LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={}",
    # Without --multi_gpu it starts one process, on a CPU too.
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_port={}",
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launcher_trains_with_every_process(base, data, tmp_path, name):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = LAUNCHERS[name].format(free.getsockname()[1]).split()
    options = ["--steps=12", "--learning-rate=0.01", "--device=cpu", "--json"]
    finetune = ["-m", "limpet", "finetune", base, data, "--out", tmp_path / "out", *options]
    line = [sys.executable, "-m", *launcher, *finetune]
    result = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["within_limit"]
    assert result.stderr.count("Training 12 steps of 8") == 1
    assert answer_loss(tmp_path / "out") < answer_loss(base) - 0.05
