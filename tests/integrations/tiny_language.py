"""A language model of twelve words, with a tokenizer and new text for it."""

import copy

import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model

from limpet.integrations.transformers import own_text
from tests.drift.test_drift import divergences

WORDS = ["<s>", "<end>", "user", "assistant", *"abcdefgh"]
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)


def tokenizer(*, chat=False):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "a")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "<end>", "pad_token": "<end>"}
    template = TEMPLATE if chat else None
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, **special
    )


def model(*, context=12, width=8, **adapter):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=width,
        intermediate_size=width,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=context,
        initializer_range=0.85 / width**0.5,
        bos_token_id=0,
        eos_token_id=1,
    )
    base = transformers.LlamaForCausalLM(config)
    if not adapter:
        return base
    return get_peft_model(base, LoraConfig(target_modules="all-linear", **adapter))


def new_text(examples=16):
    rows = torch.tensor([4, 5, 6] * 4).unfold(0, 9, 1)
    return [{"input_ids": rows[i % 3], "labels": rows[i % 3]} for i in range(examples)]


class Witness:
    """Measures the drift over the whole vocabulary, on text that nothing else has seen."""

    def __init__(self, model, tokenizer):
        self.start = copy.deepcopy(model).eval()
        batches = own_text(
            model, tokenizer, examples=256, generator=torch.Generator().manual_seed(99)
        )
        self.ids, self.labels = (
            torch.nn.utils.rnn.pad_sequence(
                [row for batch in batches for row in batch[key]], True, padding
            )
            for key, padding in (("input_ids", 1), ("labels", -100))
        )

    def __call__(self, model):
        each = divergences(self.start(input_ids=self.ids).logits, model(input_ids=self.ids).logits)
        return each[:, :-1][self.labels[:, 1:] != -100].mean().item()
