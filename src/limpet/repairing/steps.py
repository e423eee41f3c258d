"""A few steps of distillation: from the tuned model on its task, and from the base on the kinds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from tqdm import tqdm

from limpet.data.huggingface import is_text
from limpet.drift import Drift
from limpet.repairing.correction import Correction
from limpet.repairing.kinds import Kind, at_once

STEPS = 12
RATE = 0.12
"""Adam's learning rate, as a share of the size of the change."""
WEIGHT = 1.2
"""Of a kind at its limit, against the task. It grows with the drift, up to `_MOST` times."""
MOST_ACTIVATIONS, _BYTES_AN_OUTPUT = 2**30, 12
_MOST, _FAR_UNDER, _EVERY = 4.0, 0.5, 4


def distil(
    correction: Correction, tasks: Sequence[tuple[Drift, float]], kinds: Mapping[str, Kind]
) -> str | None:
    """Every step reads each task. It comes with its gain, of which its divergence is a share.

    The unit of the shares' sum is its first value, and that of a kind's drift is its limit.

    The run is too short for `Budget`'s feedback, so a search afterwards meets the limits. The
    result names the kind that was nearest to its limit.
    """
    parameters, rate = correction.parameters, RATE * correction.scale
    optimizer = torch.optim.Adam(parameters, rate, betas=(0.7, 0.95))
    ratios: dict[str, float] = {}
    lost = max(sum(t.measure(3 * at_once(t, 128)).mean / gain for t, gain in tasks), 1e-9)
    drifts = [task for task, _ in tasks] + [kind.teacher for kind in kinds.values()]
    with correction.attached(), _checkpointing(drifts, sum(map(len, parameters))):
        for step in tqdm(range(STEPS), "limpet: repairing", disable=None, delay=2, leave=False):
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / 2, 1) * (1 - step / STEPS)
            for task, gain in tasks:
                if not (loss := task.loss(at_once(task, 128))).requires_grad:
                    return None  # the model reads the weights without calling their layers
                (loss / gain / lost).backward(inputs=parameters)
            for name, kind in kinds.items():
                if step % _EVERY and ratios[name] < _FAR_UNDER:
                    continue
                count = min(at_once(kind.teacher, 64), kind.fitted)
                # From the end, where the moments have read least.
                start = (-count * (step + 1)) % (kind.fitted - count + 1)
                drift = kind.teacher.loss(count, start=start)
                ratio = float(drift.detach()) / kind.limit
                ratios[name] = (ratios.get(name, ratio) + ratio) / 2
                (WEIGHT * min(ratios[name], _MOST) * drift / kind.limit).backward(inputs=parameters)
            _normalise([p.grad for p in parameters if p.grad is not None])
            optimizer.step()
            optimizer.zero_grad()
    return max(ratios, key=ratios.__getitem__)


@contextmanager
def _checkpointing(drifts: Sequence[Drift], outputs: int) -> Iterator[None]:
    """Where a pass's activations would be large. `outputs` is the changed layers' summed width."""
    with ExitStack() as stack:
        if _BYTES_AN_OUTPUT * outputs * max(map(_tokens_at_once, drifts)) > MOST_ACTIVATIONS:
            for module in drifts[0].model.modules():
                if hasattr(module, "gradient_checkpointing"):  # of Transformers
                    stack.enter_context(patch.object(module, "gradient_checkpointing", True))
        yield


def _tokens_at_once(drift: Drift) -> float:
    tokens = sum(batch["input_ids"].numel() for batch in drift.batches if is_text(batch))
    return at_once(drift, 128) * tokens / drift.examples


def _normalise(gradients: list[torch.Tensor]) -> None:
    """The first steps' gradients are far larger than the later ones', and would linger in Adam."""
    norm = torch.nn.utils.get_total_norm(gradients).clamp(min=1e-20)
    for gradient in gradients:
        gradient.div_(norm.to(gradient.device)).nan_to_num_(0, 0, 0)
