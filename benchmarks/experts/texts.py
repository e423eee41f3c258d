"""Three LoRA experts of distilgpt2, each on its own kind of text."""

import json
import random
import re
import sysconfig
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import limpet
from benchmarks.experts.rivals import RIVALS, Candidates, Expert, Weights, input_moments, tuned
from benchmarks.memory import peak_bytes
from limpet.integrations.peft import lora_adapters

MODEL = "distilbert/distilgpt2"
KINDS = ("Python", "C", "Wikipedia")
TOKENS, BATCH, STEPS, RATE, LORA_RANK = 64, 4, 60, 2e-3, 8
SEQUENCES = {"training": STEPS * BATCH, "validation": 8, "test": 32}
MEASURED = 64
_CHARACTERS_A_DOCUMENT = 10_000


def documents(kind: str, wikitext: Path) -> list[str]:
    """Python's standard library, its C headers, or the articles of a WikiText file."""
    if kind == "Wikipedia":
        return re.split(r"\n(?= = [^=])", wikitext.read_text(encoding="utf-8"))
    folder, pattern = {"Python": ("stdlib", "[a-z]*.py"), "C": ("include", "**/*.h")}[kind]
    files = sorted(Path(sysconfig.get_path(folder)).glob(pattern))
    return [file.read_text(encoding="utf-8") for file in files]


def split_sequences(kind: str, wikitext: Path) -> Weights:
    """Sequences for training, validation and test, of which no two parts share a document."""
    tokenizer, shuffler = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    texts = documents(kind, wikitext)
    shuffler.shuffle(texts)
    fifth = len(texts) // 5
    parts = texts[2 * fifth :], texts[:fifth], texts[fifth : 2 * fifth]
    sequences = {}
    for (name, count), part in zip(SEQUENCES.items(), parts, strict=True):
        encoded = tokenizer([text[:_CHARACTERS_A_DOCUMENT] for text in part], verbose=False)
        pieces = [p for ids in encoded["input_ids"] for p in torch.tensor(ids).split(TOKENS)]
        whole = [piece for piece in pieces if len(piece) == TOKENS]
        sequences[name] = torch.stack(shuffler.sample(whole, count))
    return sequences


def cached(path: Path, make: Callable[[], Weights]) -> Weights:
    if not path.exists():
        save_file({name: values.contiguous() for name, values in make().items()}, path)
    return load_file(path)


def load_base() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(MODEL).eval()


class TextExpert:
    """What is made of one kind of text. Each part is made once, and kept in a folder."""

    def __init__(self, kind: str, wikitext: Path, folder: Path) -> None:
        self._path = lambda part: folder / f"{kind}-{part}.safetensors"
        self.sequences = cached(self._path("text"), lambda: split_sequences(kind, wikitext))
        self._seed = KINDS.index(kind)
        self._measured = [
            {"input_ids": ids} for ids in self.sequences["training"][-MEASURED:].split(BATCH)
        ]

    def model(self) -> nn.Module:
        torch.manual_seed(self._seed)
        targets = ["c_attn", "c_proj", "c_fc"]
        config = LoraConfig(r=LORA_RANK, target_modules=targets, fan_in_fan_out=True)
        model = get_peft_model(load_base(), config)
        model.load_state_dict(cached(self._path("lora"), lambda: self._train(model)), strict=False)
        return model.eval()

    def _train(self, model: nn.Module) -> Weights:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimizer = torch.optim.AdamW(trained.values(), RATE)
        for ids in self.sequences["training"].split(BATCH):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
        return {name: parameter.detach() for name, parameter in trained.items()}

    def penalty(self, rank: int | None) -> Path:
        path = self._path(f"penalty-{rank}")
        if not path.exists():
            fisher = limpet.KroneckerFisher("sample", rank=rank)
            penalty = limpet.Penalty(self.model(), fisher, strength=1.0, adapters=lora_adapters)
            penalty.consolidate(self._measured, generator=torch.Generator().manual_seed(0))
            penalty.save(path)
        return path

    def for_rivals(self) -> Expert:
        plain = cache(lambda: self.model().merge_and_unload())
        names = [
            f"transformer.h.{block}.{layer}"
            for block in range(6)
            for layer in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        ]
        weights = [f"{name}.weight" for name in names]

        def change() -> Weights:
            own, base = plain().state_dict(), load_base().state_dict()
            return {name: own[name] - base[name] for name in weights}

        def fisher() -> Weights:
            options = {"parameters": weights, "generator": torch.Generator().manual_seed(0)}
            estimator = limpet.DiagonalFisher("sample")
            return limpet.importance(plain(), self._measured, estimator, **options)

        def moments() -> Weights:
            layers, body = (
                {name: plain().get_submodule(name) for name in names},
                plain().transformer,
            )
            return input_moments(layers, lambda: [body(**b) for b in self._measured], bias=False)

        parts = (cached(self._path(make.__name__), make) for make in (change, fisher, moments))
        return Expert(*parts, inputs_first=True)


def prepare(kind: str, wikitext: Path, folder: Path, ranks: list[int | None]) -> list[Path]:
    expert = TextExpert(kind, wikitext, folder)
    expert.for_rivals()
    return [expert.penalty(rank) for rank in ranks]


def measured_merge(files: list[Path], result: Path) -> dict:
    """Only a fresh process can tell the memory."""
    model = load_base()
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # the file is only mapped until it is read
    before, start = peak_bytes(), time.process_time()
    limpet.merge(model, files, damping=0.1)
    costs = {
        "cpu_seconds": round(time.process_time() - start, 1),
        "megabytes_of_files": round(sum(file.stat().st_size for file in files) / 1e6),
        "peak_megabytes_before": round(before / 1e6),
        "peak_megabytes": round(peak_bytes() / 1e6),
    }
    own, base = model.state_dict(), load_base().state_dict()
    save_file({n: own[n] - base[n] for n in own if not torch.equal(own[n], base[n])}, result)
    return costs


@torch.no_grad()
def losses(base: nn.Module, change: Weights, sequences: Tensor) -> Tensor:
    """Of each sequence, in nats a token."""
    weights = {name: base.get_parameter(name) + values for name, values in change.items()}
    each = []
    for ids in sequences.split(8):
        logits = torch.func.functional_call(base, weights, ids).logits[:, :-1]
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        each.append(loss.view(len(ids), -1).mean(1))
    return torch.cat(each)


def compare(wikitext: Path, folder: Path, merged: dict[str, Path]) -> dict:
    """Each method's loss on each test sequence of each kind of text."""
    base, experts = load_base(), [TextExpert(kind, wikitext, folder) for kind in KINDS]
    validation = torch.cat([expert.sequences["validation"] for expert in experts])

    def test(*changes: Weights) -> list[list[float]]:
        """With one change for all the texts, or one for each."""
        return [
            [round(float(loss), 4) for loss in losses(base, change, expert.sequences["test"])]
            for change, expert in zip(changes * len(KINDS), experts, strict=False)
        ]

    def result(candidates: Candidates) -> dict:
        return tuned(
            candidates, lambda c: round(float(losses(base, c, validation).mean()), 4), test
        )

    if not (path := folder / "rivals.json").exists():
        for_rivals = [expert.for_rivals() for expert in experts]
        results = {
            "base": {"test": test({})},
            "experts apart": {"test": test(*(expert.change for expert in for_rivals))},
        } | {name: result(rival(for_rivals)) for name, rival in RIVALS.items()}
        path.write_text(json.dumps(results))
    ours = {name: result([({}, load_file(file))]) for name, file in merged.items()}
    return json.loads(path.read_text()) | ours
