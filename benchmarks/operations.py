"""Operations, and waits for the device, that `max_drift` would cost on a GPU: counted on a CPU.

A tensor counts as on the device if it depends on a weight. A wait is a read of such a tensor's
values by the host, or an operation whose result's shape depends on them. The model is a narrow
Llama with random weights, and limpet takes the block sizes that it would on an accelerator.
"""

import os
import tempfile
from collections import Counter
from contextlib import contextmanager
from itertools import product

import peft
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from writing import small_llama

import limpet
from limpet.drift import causal_lm, outcomes, passes
from limpet.integrations.transformers import own_kinds

STEPS = 16
aten = torch.ops.aten
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2}


class Operations(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.counts, self.on_device = Counter(), WeakIdKeyDictionary()
        self.on_device.update(dict.fromkeys(p.untyped_storage() for p in model.parameters()))

    def holds(self, value) -> bool:
        return isinstance(value, torch.Tensor) and value.untyped_storage() in self.on_device

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, kind = operation(*args, **kwargs or {}), operation.overloadpacket
        if any(map(self.holds, tree_leaves((args, kwargs)))):
            indices = args[1] if kind in (aten.index, aten.index_put_) else ()
            is_masked = any(self.holds(i) and i.dtype == torch.bool for i in indices)
            self.counts.update(operations=not operation.is_view, waits=kind in WAITS or is_masked)
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self.on_device[tensor.untyped_storage()] = None
        return result


class Copies(TorchFunctionMode):
    """On a CPU, a copy to the host is no operation."""

    def __init__(self, operations: Operations):
        super().__init__()
        self.operations = operations

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), getattr(function, "__name__", "")
        to_host = name in ("cpu", "tolist") or (name == "to" and args[1:2] == ("cpu",))
        if to_host and self.operations.holds(args[0]):
            self.operations.counts["waits"] += 1
            if name != "tolist":
                with torch.utils._python_dispatch._disable_current_modes():
                    return result.clone()
        return result


def count(layers: int, tokens: int) -> dict[str, Counter]:
    torch.manual_seed(0)
    model, tokenizer = small_llama(layers, width=32, vocabulary=2048)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 0.03), torch.randint(99, (4, tokens))
    operations, found = Operations(model), {}

    @contextmanager
    def part(name: str):
        operations.counts = found.setdefault(name, Counter())
        with operations, Copies(operations):
            yield

    with part("writing"):
        keep = own_kinds(model, tokenizer, tokens=tokens)
    with part("recording"):
        limit = limpet.DriftLimit(model, keep, 1e-4, batch_size=4, steps=STEPS)
    for step in range(STEPS):
        with part("plain step" if step == STEPS - 1 else ""):
            optimizer.zero_grad()
            model(input_ids=batch, labels=batch).loss.backward()
        with part(f"step {step}"):
            limit.backward()
        optimizer.step()
        with part(f"step {step}"):
            limit.step()
    with part("report"):
        limit.report()
    # The dearest step, apart from the first, which looks at the model.
    steps = [found.pop(f"step {step}") for step in range(STEPS)][1:]
    found["limit, in a step"] = Counter({key: max(s[key] for s in steps) for key in found[""]})
    return {name: counts for name, counts in found.items() if name}


def main() -> None:
    causal_lm._CPU_LOGITS = causal_lm._ACCELERATOR_LOGITS
    outcomes._CPU_BLOCK = outcomes._ACCELERATOR_BLOCK
    passes._CPU_TOKENS = passes._ACCELERATOR_TOKENS
    print("operations / waits")
    for layers, tokens in product((2, 8), (64, 512)):
        with tempfile.TemporaryDirectory() as os.environ["LIMPET_CACHE_DIR"]:
            found = count(layers, tokens)
        cells = (f"{name} {c['operations']} / {c['waits']}" for name, c in found.items())
        print(f"{layers} layers, {tokens} tokens:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
