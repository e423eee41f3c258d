"""The sampled Fisher of Transformers models, fed as people feed them, in gradient passes."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from timing import parse, ratios
from torch import Tensor, nn

import limpet

WIDTH, HIDDEN, HEADS, LAYERS, WORDS = 384, 1024, 6, 2, 2048
MELS, FRAMES = 80, 256
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
}
Batch = dict[str, Tensor]


def llama() -> nn.Module:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))


def bert() -> nn.Module:
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def t5() -> nn.Module:
    sizes = {"d_model": WIDTH, "d_ff": HIDDEN, "num_heads": HEADS, "num_layers": LAYERS}
    config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def mixtral() -> nn.Module:
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**SIZES, **experts, use_cache=False)
    return transformers.MixtralForCausalLM(config)


def whisper() -> nn.Module:
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": HIDDEN}
    config = transformers.WhisperConfig(
        vocab_size=WORDS,
        d_model=WIDTH,
        num_mel_bins=MELS,
        max_source_positions=FRAMES // 2,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    )
    return transformers.WhisperForConditionalGeneration(config)


def texts(examples: int, length: int) -> Batch:
    words = torch.randint(1, WORDS, (examples, length))
    return {"input_ids": words, "labels": words}


def padded(examples: int, length: int) -> Batch:
    """The longest text fills the batch, and the others are at least half as long."""
    lengths = torch.randint(length // 2, length + 1, (examples, 1))
    lengths[torch.randint(examples, ())] = length
    present = torch.arange(length) < lengths
    words = texts(examples, length)["input_ids"] * present
    return {
        "input_ids": words,
        "attention_mask": present.long(),
        "labels": words.where(present, -100),
    }


def translations(examples: int, length: int) -> Batch:
    return padded(examples, length) | {"labels": padded(examples, 48)["labels"]}


def recordings(examples: int, length: int) -> Batch:
    sound = torch.randn(examples, MELS, FRAMES)
    return {"input_features": sound, "labels": padded(examples, length // 2)["labels"]}


@dataclass
class Case:
    model: Callable[[], nn.Module]
    batch: Callable[[int, int], Batch]
    batches: int
    examples: int = 8

    def build(self, times: int, device: torch.device) -> tuple[nn.Module, list[Batch]]:
        """Each batch has another length, from 48 to 128 tokens."""
        torch.manual_seed(0)
        count = self.batches * times
        lengths = torch.linspace(48, 128, count).round().long()[torch.randperm(count)]
        batches = [self.batch(self.examples, length) for length in lengths.tolist()]
        on_device = [{key: value.to(device) for key, value in batch.items()} for batch in batches]
        return self.model().to(device).eval(), on_device


CASES = {
    "llama-padded": Case(llama, padded, 6),
    "llama-pairs": Case(llama, texts, 12, examples=2),
    "bert": Case(bert, padded, 6),
    "t5": Case(t5, translations, 4),
    "mixtral": Case(mixtral, texts, 4),
    "whisper": Case(whisper, recordings, 4),
}


def gradient_pass(model: nn.Module, batches: list[Batch]) -> None:
    for batch in batches:
        model.zero_grad()
        model(**batch).loss.backward()


def compare(times: int, device: torch.device, rounds: int) -> None:
    print(f"\n{times} × the data")
    costs = []
    for name, case in CASES.items():
        model, batches = case.build(times, device)
        work = {name: partial(limpet.importance, model, batches, limpet.DiagonalFisher("sample"))}
        costs.append(ratios(partial(gradient_pass, model, batches), work, rounds, times == 1)[name])
        print(f"  {name:16}{costs[-1]:6.2f} passes", flush=True)
    print(f"  {'geometric mean':16}{statistics.geometric_mean(costs):6.2f}")


if __name__ == "__main__":
    parts = {"small": 1, "large": 10}
    arguments = parse(__doc__, parts)
    for part in arguments.only:
        compare(parts[part], arguments.device, max(1, arguments.rounds // parts[part]))
