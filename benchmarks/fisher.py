"""The exact diagonal Fisher in gradient passes, beside other libraries."""

from dataclasses import dataclass
from functools import partial

import peers
import torch
from timing import (
    Batch,
    dense_workload,
    gradient_pass,
    in_batches,
    parse,
    ratios,
    resnet_workload,
    seconds,
)

import limpet


@dataclass
class Case:
    workload: object
    classes: int
    examples: int
    batch_sizes: tuple[int, ...]
    """Everyone, the gradient pass included, gets the best of these."""
    slow: dict[str, int]
    """Libraries so slow that they get only this many examples, and their time is scaled."""


CASES = {
    "dense-2": Case(dense_workload, 2, 12_000, (2048, 4096, 12_000), {"vmap": 32, "loop": 32}),
    "dense-10": Case(dense_workload, 10, 12_000, (512, 2048, 4096), {"vmap": 8, "loop": 16}),
    "resnet-2": Case(
        resnet_workload, 2, 1024, (16, 32, 64, 128), {"BackPACK": 64, "vmap": 32, "loop": 16}
    ),
    "resnet-10": Case(
        resnet_workload, 10, 128, (8, 32, 64), {"BackPACK": 32, "vmap": 8, "loop": 4}
    ),
}
OWN_BATCH_SIZES = {"vmap": (2, 8, 32), "loop": (1,)}


def best_size(work, data: Batch, sizes: tuple[int, ...]) -> int:
    """Timed twice, on as many examples as the largest batch holds."""
    sample = (data[0][: max(sizes)], data[1][: max(sizes)])
    sizes = tuple(size for size in sizes if size <= len(sample[1]))
    runs = {size: partial(work, in_batches(sample, size)) for size in sizes}
    return (
        sizes[0]
        if len(sizes) == 1
        else min(sizes, key=lambda size: min(seconds(runs[size]), seconds(runs[size])))
    )


def compare(name: str, case: Case, device: torch.device, rounds: int) -> None:
    model, data = case.workload(case.classes, case.examples, device)
    size = best_size(lambda batches: gradient_pass(model, batches)(), data, case.batch_sizes)
    print(f"\n{name}: {case.examples:,} examples, the gradient pass in batches of {size}")
    ours = peers.with_limpet(model)
    work, notes = {}, {}
    for library, make in {"limpet": peers.with_limpet, **peers.installed()}.items():
        fisher = make(model)
        examples = case.slow.get(library, case.examples)
        part = (data[0][:examples], data[1][:examples])
        best = best_size(fisher, part, OWN_BATCH_SIZES.get(library, case.batch_sizes))
        few = in_batches((data[0][:4], data[1][:4]), 4)
        gap = float((fisher(few) - ours(few)).norm() / ours(few).norm())
        work[library] = partial(fisher, in_batches(part, best))
        notes[library] = (case.examples / examples, best, gap)
    passes = ratios(gradient_pass(model, in_batches(data, size)), work, rounds)
    for library, (scale, best, gap) in notes.items():
        verdict = "agrees" if gap < 1e-3 else "DISAGREES"
        cost = passes[library] * scale
        print(f"  {library:11}{cost:8.2f} passes, batch {best}; {verdict} with limpet ({gap:.0e})")


def fixed_batches(device: torch.device, rounds: int) -> None:
    print("\n784-400-400, 12,000 examples in batches of 2,048")
    for classes in (2, 10):
        model, data = dense_workload(classes, 12_000, device)
        batches = in_batches(data, 2048)
        work = {"exact": partial(limpet.importance, model, batches)}
        passes = ratios(gradient_pass(model, batches), work, rounds)["exact"]
        print(f"  {classes} classes: {passes:.2f} passes")


def language_model(device: torch.device, rounds: int) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()
    batches = [{"input_ids": ids} for ids in torch.randint(50_000, (24, 128)).to(device).split(8)]

    def one_pass() -> None:
        for batch in batches:
            model.zero_grad()
            model(**batch, labels=batch["input_ids"]).loss.backward()

    work = {"sample": partial(limpet.importance, model, batches, limpet.DiagonalFisher("sample"))}
    passes = ratios(one_pass, work, min(rounds, 2))["sample"]
    print(f"\ndistilgpt2, SAMPLE, 24 sequences of 128 tokens in batches of 8: {passes:.2f} passes")


if __name__ == "__main__":
    parts = {
        "fixed": fixed_batches,
        **{name: partial(compare, name, case) for name, case in CASES.items()},
        "distilgpt2": language_model,
    }
    arguments = parse(__doc__, parts)
    for part in arguments.only:
        parts[part](arguments.device, arguments.rounds)
