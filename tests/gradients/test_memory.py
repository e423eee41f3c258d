"""The bytes of the tensors that are alive at once while a model is measured."""

import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import limpet
from limpet.gradients import engine

SAMPLED = limpet.DiagonalFisher("sample")


class Peak(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.most = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_sparse:
                storage = tensor.untyped_storage()
                if id(storage) not in self.alive:
                    weakref.finalize(storage, self.alive.pop, id(storage))
                self.alive[id(storage)] = storage.nbytes()
        self.most = max(self.most, sum(self.alive.values()))
        return result


def peak(model, batch):
    with Peak() as watched:
        limpet.importance(model, [batch], SAMPLED, likelihood=limpet.Categorical(-1))
    return watched.most


def test_the_budget_holds_from_the_first_chunk():
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 50_000))
    assert peak(model, torch.randint(100, (4, 192))) <= engine.CPU_BYTES


def test_activation_checkpointing_stays_in_force():
    sizes = {"hidden_size": 16, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=12, **sizes)
    model, batch = transformers.LlamaForCausalLM(config), {"input_ids": torch.randint(8, (2, 256))}
    plain = peak(model, batch)
    model.gradient_checkpointing_enable()
    assert peak(model, batch) < plain / 4


def test_a_transformers_without_its_checkpointing_layer_is_refused(monkeypatch):
    model = transformers.pytorch_utils.Conv1D(2, 2)
    assert transformers.GradientCheckpointingLayer  # whose import replaces the lazy module
    monkeypatch.setattr("transformers.GradientCheckpointingLayer", None)
    with pytest.raises(limpet.errors.UnsupportedError, match="GradientCheckpointingLayer"):
        limpet.importance(model, [torch.ones(1, 2)])
