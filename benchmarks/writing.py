"""Processor time of `own_text` against the model's own `generate`, on the same prompts.

    python benchmarks/writing.py [--model NAME] [--examples 16] [--tokens 64 1024]

Without `--model`, it uses a small Llama with random weights. No text ends early.
"""

import argparse
import time

import tokenizers
import transformers

from limpet.integrations.transformers import own_text


def small_llama(layers=2, width=128, vocabulary=8192):
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes)
    words = tokenizers.models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))
    return transformers.LlamaForCausalLM(config).eval(), tokenizer


def seconds(function, *arguments, **options):
    start = time.process_time()
    function(*arguments, **options)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--examples", type=int, default=16)
    parser.add_argument("--tokens", type=int, nargs="+", default=[64, 1024])
    args = parser.parse_args()
    if args.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    else:
        model, tokenizer = small_llama()
    model.generation_config.eos_token_id = tokenizer.eos_token = None
    ids = tokenizer(["7"] * args.examples, return_tensors="pt")["input_ids"]
    own = {"examples": args.examples, "prompts": ["7"], "template": False}
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    own_text(model, tokenizer, tokens=2, **own)  # to warm up
    model.generate(ids, max_new_tokens=2, **sampling)
    for tokens in args.tokens:
        ours = seconds(own_text, model, tokenizer, tokens=tokens, **own)
        theirs = seconds(model.generate, ids, max_new_tokens=tokens, **sampling)
        print(f"{tokens} tokens: own_text {ours:.2f} s, generate {theirs:.2f} s")


if __name__ == "__main__":
    main()
