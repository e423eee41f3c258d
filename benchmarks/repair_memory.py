"""The peak memory of `limpet.repair` and of inference, on a random Llama with wide layers."""

import argparse

import peft
import torch
import transformers
from memory import fresh_processes, peak_bytes

import limpet

VOCABULARY, TEXTS, TOKENS = 2048, 16, 128


def texts(half: int, batches: int) -> list[dict]:
    """The new ones and the old ones use different halves of the vocabulary."""
    ids = torch.randint(VOCABULARY // 2, (batches, TEXTS, TOKENS)) + half * VOCABULARY // 2
    return [{"input_ids": each} for each in ids]


def peak(layers: int, repairs: bool) -> tuple[float, float]:
    """In MB: with the model loaded, and at the end."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 1024, "intermediate_size": 14_336, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=layers, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, loaded = peft.get_peft_model(model, lora).eval(), peak_bytes()
    if repairs:
        report = limpet.repair(model, texts(0, 1), texts(1, 1))
        assert "kept" in report.notes[0], report
    else:
        with torch.no_grad():
            model(**texts(0, 1)[0])
    return loaded / 1e6, peak_bytes() / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    layers = parser.parse_args().layers
    with fresh_processes() as pool:
        for name in ("inference", "repair"):
            loaded, most = pool.submit(peak, layers, name == "repair").result()
            print(f"{name}: {most:,.0f} MB at the peak, {loaded:,.0f} MB with the model loaded")
