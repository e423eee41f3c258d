"""A model, a new text, and the scores of a fine-tuned model. What runs share is kept in a cache."""

import random
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import peft
import torch
import transformers

import limpet
from limpet.integrations.peft import lora_adapters
from limpet.integrations.transformers import own_text

MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOKENS, BATCH = 64, 4
ESTIMATORS = {
    "l2": limpet.Identity(),
    "diagonal": limpet.DiagonalFisher("sample"),
    "kronecker": limpet.KroneckerFisher("sample", rank=32),
}


def python_source() -> dict[str, list[Path]]:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(0).shuffle(files)
    train = [file for place, file in enumerate(files) if place % 10 > 1]
    return {"train": train, "test": files[::10], "valid": files[1::10]}


def licences() -> dict[str, list[Path]]:
    """Legal English, from Debian's package base-files."""
    names = {
        "train": ["GPL-3", "Apache-2.0", "MPL-2.0", "GFDL-1.3", "Artistic"],
        "test": ["LGPL-2.1", "CC0-1.0"],
        "valid": ["MPL-1.1"],
    }
    return {k: [Path("/usr/share/common-licenses", n) for n in v] for k, v in names.items()}


TEXTS = {"python": python_source, "licences": licences}


@dataclass
class Setting:
    model: str
    text: str
    tuning: str
    wikitext: Path
    cache: Path

    @cached_property
    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(MODELS[self.model])

    def pretrained(self):
        # The same function as GPT-2's own, in one kernel.
        fused = {"activation_function": "gelu_pytorch_tanh"} if self.model == "distilgpt2" else {}
        return transformers.AutoModelForCausalLM.from_pretrained(
            MODELS[self.model], dtype=torch.float32, **fused
        )

    def trainable(self, seed: int):
        model = self.pretrained()
        transformers.set_seed(seed)
        if self.tuning == "full":
            return model
        lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        lora.task_type = "CAUSAL_LM"
        return peft.get_peft_model(model, lora)

    def training_data(self, steps: int, seed: int) -> list[dict[str, torch.Tensor]]:
        pieces = self._pieces(self.text, "train", TEXTS[self.text]()["train"])
        order = torch.randperm(len(pieces), generator=torch.Generator().manual_seed(seed))
        return [{"input_ids": row, "labels": row} for row in pieces[order[: steps * BATCH]]]

    def own(self, examples: int, seed: int) -> list[dict[str, torch.Tensor]]:
        def write():
            generator = torch.Generator().manual_seed(seed)
            model = self.pretrained()
            return own_text(model, self.tokenizer, examples=examples, generator=generator)

        return self._cached(f"own-{examples}-{seed}", write)

    def penalty(self, model, estimator: str, strength: float) -> limpet.Penalty:
        """Measured on 128 own texts. The strength is for a token."""
        adapters = lora_adapters if self.tuning == "lora" else None
        penalty = limpet.Penalty(
            model, ESTIMATORS[estimator], strength=strength / TOKENS, adapters=adapters
        )

        def measure():
            texts = self.own(128, 1000)
            penalty.consolidate(texts, generator=torch.Generator().manual_seed(0))
            return penalty.state_dict()

        penalty.load_state_dict(self._cached(f"{estimator}-{self.tuning}", measure))
        return penalty

    @torch.no_grad()
    def scores(self, model, split: str) -> dict[str, float]:
        """The drift is summed over the whole vocabulary, by code that shares none with `Drift`."""
        model.eval()
        held_out = {
            self.text: TEXTS[self.text]()[split],
            "wikitext": [self.wikitext / f"{split}.txt"],
        }
        changes = {}
        for name, files in held_out.items():
            rows = self._pieces(name, split, files)[:32]
            before = self._cached(
                f"loss-{name}-{split}", lambda rows=rows: _loss(self.pretrained(), rows)
            )
            changes[name] = _loss(model, rows) - before
        fresh = self.own(64, {"test": 2000, "valid": 3000}[split])

        def remember():
            pretrained = self.pretrained()
            return [_log_probabilities(pretrained, batch).half() for batch in fresh]

        sums, counts = [], []
        for batch, then in zip(fresh, self._cached(f"then-{split}", remember), strict=True):
            then = then.float().log_softmax(-1)
            each = (then.exp() * (then - _log_probabilities(model, batch))).sum(-1)
            lengths = (batch["labels"][:, 1:] != -100).sum(1).tolist()
            sums += [float(text.sum()) for text in each.split(lengths)]
            counts += lengths
        drift = sum(sums) / sum(counts)
        scatter = sum((s - drift * n) ** 2 for s, n in zip(sums, counts, strict=True))
        return {
            "gain": -changes[self.text],
            "wikitext_rise": changes["wikitext"],
            "drift": drift,
            "drift_error": scatter**0.5 / sum(counts),
        }

    def _pieces(self, name: str, split: str, files: list[Path]) -> torch.Tensor:
        def cut():
            texts = [file.read_text("utf-8")[: 2_000_000 // len(files)] for file in files]
            tokens = map(torch.tensor, self.tokenizer(texts, verbose=False)["input_ids"])
            pieces = [row for text in tokens for row in text.split(TOKENS) if len(row) == TOKENS]
            random.Random(0).shuffle(pieces)
            return torch.stack(pieces)

        return self._cached(f"pieces-{name}-{split}", cut)

    def _cached(self, name: str, make: Callable[[], object]):
        file = self.cache / f"{self.model}-{name}.pt"
        if not file.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            with torch.random.fork_rng():
                torch.save(make(), file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
        return torch.load(file, weights_only=True, mmap=True)


def _loss(model, rows: torch.Tensor) -> float:
    losses = [model(input_ids=batch, labels=batch).loss for batch in rows.split(BATCH)]
    return float(torch.stack(losses).mean())


def _log_probabilities(model, batch) -> torch.Tensor:
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return logits[:, :-1][batch["labels"][:, 1:] != -100].log_softmax(-1)
