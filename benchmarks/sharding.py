"""Peak memory a process under `fully_shard`, on a CPU with Linux.

python benchmarks/sharding.py [--processes 1 2 4] [--layers 12] [--width 512]
"""

import argparse
import gc
import os
import re
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import distributed, multiprocessing
from torch.distributed.fsdp import fully_shard

import limpet
from limpet.integrations.peft import lora_adapters

WORDS, TEXTS, TOKENS = 2048, 4, 16
SETTINGS = {"All weights, diagonal": False, "LoRA, Kronecker of rank 32": True}


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_of(work):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    work()
    return mebibytes("VmHWM")


def sharded_llama(layers, width, lora):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=8,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config)
    units = list(model.model.layers)
    if lora:
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    for unit in (*units, model):
        fully_shard(unit, mesh=mesh)
    return model


def measure(layers, width, lora):
    """Each phase's peak, in MiB over the process without a model, and the size of the state."""
    gc.collect()
    bare = mebibytes("VmRSS")
    model = sharded_llama(layers, width, lora)
    ids = torch.randint(WORDS, (TEXTS, TOKENS))[
        distributed.get_rank() :: distributed.get_world_size()
    ]
    batch = {"input_ids": ids, "labels": ids}
    estimator = (
        limpet.KroneckerFisher("sample", rank=32) if lora else limpet.DiagonalFisher("sample")
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def new_penalty():
        return limpet.Penalty(
            model, estimator, strength=1.0, adapters=lora_adapters if lora else None
        )

    def steps(penalty=None):
        for _ in range(2):  # the first makes the optimizer's state
            model(**batch).loss.backward()
            if penalty is not None:
                penalty.backward()
            optimizer.step()
            optimizer.zero_grad()

    penalty = new_penalty()
    peaks = {
        "Weights": peak_of(lambda: None),
        'Measuring, `gather="model"`': peak_of(
            lambda: new_penalty().consolidate([batch], gather="model")
        ),
        'Measuring, `gather="units"`': peak_of(
            lambda: penalty.consolidate([batch], gather="units")
        ),
        "An AdamW step with the penalty": peak_of(lambda: steps(penalty)),
    }
    state = penalty.state_bytes / 2**20
    penalty = None
    peaks["An AdamW step without it"] = peak_of(steps)
    return {name: peak - bare for name, peak in peaks.items()} | {"`penalty.state_bytes`": state}


def serve(rank, count, port, options, queue):
    torch.set_num_threads(1)
    store = distributed.TCPStore("127.0.0.1", port)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=count)
    for setting, lora in SETTINGS.items():
        measure(1, 64, lora)  # loads the code that the real run needs
        peaks = measure(options.layers, options.width, lora)
        most = torch.tensor(list(peaks.values()))
        distributed.all_reduce(most, distributed.ReduceOp.MAX)
        if rank == 0:
            queue.put((setting, dict(zip(peaks, most.tolist(), strict=True))))
    distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=512)
    options = parser.parse_args()
    # With this, glibc hands freed tensors back to the system at once.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "16384", "GLOO_SOCKET_IFNAME": "lo"}
    multiprocessing.set_forkserver_preload(["__main__"])
    queue = multiprocessing.get_context("forkserver").SimpleQueue()
    tables = {setting: [] for setting in SETTINGS}
    for count in options.processes:
        store = distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        arguments = (count, store.port, options, queue)
        multiprocessing.start_processes(serve, arguments, count, start_method="forkserver")
        for setting, peaks in (queue.get() for _ in SETTINGS):
            tables[setting].append(peaks)
    for setting, columns in tables.items():
        print(f"\n| {setting} |", " | ".join(map(str, options.processes)), "|")
        print("|---" * (1 + len(columns)) + "|")
        for phase in columns[0]:
            print(f"| {phase} |", " | ".join(f"{column[phase]:.0f}" for column in columns), "|")


if __name__ == "__main__":
    main()
