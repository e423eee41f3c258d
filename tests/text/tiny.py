"""Tiny models and tokenizers, and batches read back as words."""

import copy
from functools import cache
from importlib.resources import files

import tokenizers
import torch
import transformers

WORDS = ["<s>", "<end>", "user", "assistant", "system", "tools", *"abcdefghij"]
TEMPLATE = (
    "{% if tools %}tools {{ tools[0].function.name }} <end> {% endif %}"
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {{ begin }} {% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "j", "description": "Looks up."}}]
CLASSIFIER = transformers.AutoModelForSequenceClassification


def tokenizer(template=None, words=WORDS):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "j")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        bos_token="<s>",
        eos_token="<end>",
        pad_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    )


def english_tokenizer(template=None, special=()):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=copy.deepcopy(_english()),
        chat_template=template,
        bos_token="<s>",
        eos_token="<end>",
        extra_special_tokens=list(special),
    )


@cache
def _english():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<s>", "<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = files("limpet.text").joinpath("prompts/documents.toml").read_text(encoding="utf-8")
    backend.train_from_iterator([text.partition("code =")[0]], trainer)
    return backend


def model(family="Llama", head=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    config = {
        "vocab_size": len(WORDS),
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 24,
        "initializer_range": 0.25,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    return head.from_config(getattr(transformers, f"{family}Config")(**config | settings)).eval()


def ids(words):
    return [WORDS.index(word) for word in words.split()]


def turn(role, content):
    return [{"role": role, "content": content}]


def rows(batches):
    """The tokens and labels of each, without padding."""
    return [
        (tokens[mask == 1].tolist(), labels[mask == 1].tolist())
        for batch in batches
        for tokens, labels, mask in zip(
            batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True
        )
    ]


def shown(tokens, labels, words=WORDS):
    """Words without a label are in brackets."""
    pairs = zip(tokens, labels, strict=True)
    return " ".join(f"[{words[t]}]" if label == -100 else words[t] for t, label in pairs)


def texts(batches, words=WORDS):
    return [shown(*row, words) for row in rows(batches)]
