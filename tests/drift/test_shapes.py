"""In half precision on a CPU, texts of any length run on a few shapes."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import limpet
from limpet.support.shapes import few_shapes
from tests.helpers import Counted
from tests.text import tiny


class Rows(TorchDispatchMode):
    """The rows of each matrix product."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket.__name__ in ("mm", "addmm"):
            self.seen.add(len(result))
        return result


def test_any_number_of_rows_gives_the_same_outputs_and_gradients():
    layer = nn.Linear(3, 2, dtype=torch.bfloat16).requires_grad_(False)
    for parameter in layer.parameters():  # small whole numbers, which round alike in any order
        parameter.copy_(torch.randint(-3, 4, parameter.shape))
    rows = Rows()
    for count in (0, *range(1, 1000, 7)):
        x = torch.randint(-3, 4, (2, count, 3)).bfloat16().requires_grad_()
        with few_shapes(layer), rows:
            found = layer(x)
            (gradient,) = torch.autograd.grad(found, x, found)
        assert found.equal(layer(x))
        assert gradient.equal(found @ layer.weight)
    assert rows.seen <= {0, 2, 4, 8, 16, *range(32, 257, 32), 512, 1024}
    assert "forward" not in vars(layer)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_distillation_takes_few_shapes_and_gives_the_gradient_of_float32(checkpointing):
    ids, gradients = torch.randint(8, (1, 37)), []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        model = tiny.model().to(dtype).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        drift = limpet.Drift(model, [{"input_ids": ids}])
        model.lm_head.weight.data *= 2
        with Rows() as rows, Counted() as counted:
            drift.loss().backward()
        gradients.append(model.model.layers[0].self_attn.v_proj.weight.grad.float())
        is_plain = dtype == torch.float32
        assert (36 in rows.seen) == is_plain
        assert any("flash" in name for name in counted.calls) == is_plain
    assert (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()
    assert torch.backends.cuda.flash_sdp_enabled()
