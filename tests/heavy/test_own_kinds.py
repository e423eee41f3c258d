import os

import peft
import torch
from torch import distributed

from limpet.text.kinds import own_kinds
from tests.processes import in_processes
from tests.sharding.world import FSDP, Sharded
from tests.text import tiny


def texts(model, **options):
    keep = {"asked": [{"prompt": word} for word in "abcde"]}
    own = own_kinds(model, tiny.tokenizer(tiny.TEMPLATE), keep, **options)
    return {name: tiny.texts(kind.examples) for name, kind in own.items()}


def adapted():
    return peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules="all-linear"))


def in_a_process(rank):
    os.environ["LIMPET_CACHE_DIR"] = f"cache-{rank}"
    found = [texts(adapted(), group=distributed.group.WORLD) for _ in ("cold", "warm")]
    os.environ["LIMPET_CACHE_DIR"] = f"other-{rank}"
    model = adapted()
    Sharded().spread(model, model.base_model.model.model.layers)
    found += [texts(model), texts(model, reference="base")]
    model(input_ids=torch.ones(1, 3).long()).logits.sum().backward()
    assert all((p.grad is not None) == ("lora" in name) for name, p in model.named_parameters())
    return found


def test_processes_share_the_writing_and_get_the_texts_of_one(tmp_path):
    imports = (*FSDP, "tests.heavy.test_own_kinds")
    first, second = in_processes(2, in_a_process, tmp_path, imports=imports)
    assert first == second == [texts(tiny.model())] * 4
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == [
        "cache-0",
        "other-0",
    ]
