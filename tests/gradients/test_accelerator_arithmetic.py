"""What a CPU can imitate of a GPU's arithmetic must cost neither the fast rules nor the value."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import limpet
from tests import reference
from tests.gradients.test_models import build
from tests.helpers import assert_same, batches, treatments

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution}
PRODUCTS |= {aten.convolution_backward}
MODELS = ["residual", "encoder", "conv groups", "lstm", "position table", "tied"]


def to_tensor_float(value):
    """Ten bits of mantissa are kept."""
    if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32):
        return value
    return ((value.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class TensorFloat(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in PRODUCTS:
            args = map(to_tensor_float, args)
        return operation(*args, **kwargs or {})


class AtomicAdds(TorchDispatchMode):
    """Sums in an order that changes, so that no product repeats to the last bit."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.overloadpacket in (aten.mm, aten.bmm) and result.dtype == torch.float32:
            result *= 1 + 1e-5 * torch.randn(result.shape, generator=self.generator)
        return result


@pytest.mark.parametrize("arithmetic", [TensorFloat, AtomicAdds])
@pytest.mark.parametrize("name", MODELS)
def test_rounding_keeps_the_fast_rules(name, arithmetic):
    model, x, y = build(name, torch.float32)
    options = {"likelihood": limpet.Categorical(-1)}
    with arithmetic():
        found = limpet.importance(model, batches(4, x, y), **options)
        how = treatments(model, batches(4, x, y), **options)
    assert all(words.startswith("fast rule") for words in how.values())
    assert_same(found, reference.fisher(model, x, y), 2e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_half_precision_keeps_the_fast_rules(name, dtype):
    model, x, y = build(name, dtype)
    how = treatments(model, batches(4, x, y), likelihood=limpet.Categorical(-1))
    assert all(words.startswith("fast rule") for words in how.values())
