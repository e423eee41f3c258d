"""A penalty in words."""

from limpet.estimators.base import Estimator
from limpet.estimators.calibration import EXAMPLES
from limpet.state.memory import Memory

_ANCHORS = {
    "latest": "every term is centred on the weights that the latest task ended with",
    "each": "each term is centred on the weights that its own task ended with",
}


def describe(
    estimator: Estimator,
    memory: Memory,
    *,
    strength: float,
    decay: float,
    anchors: str,
    calibrate: bool,
    adapters: bool,
) -> str:
    lines = [
        f"Estimator: {estimator!r}",
        estimator.describe(),
        f"Penalty: strength={strength:g}, decay={decay:g}, anchors={anchors!r}, "
        f"calibrate={calibrate}",
        "It is strength / 2 times the sum over tasks of each task's quadratic form, multiplied by "
        f"the decay for every later task; {_ANCHORS[anchors]}.",
    ]
    if calibrate:
        lines.append(
            "Each task's curvature is scaled to the trace of the true Fisher, estimated on up to "
            f"{EXAMPLES:,} examples."
        )
    if adapters:
        lines.append("A weight with adapters is held together with the change that they make.")

    lines.append(f"Tasks: {memory.tasks}")
    first = 1
    for summary, count in memory.history:
        tasks = f"{first}" if count == 1 else f"{first} to {first + count - 1}"
        lines.append(f"  {tasks}: {summary}")
        first += count
    lines.append(f"Parameters held: {len(memory.shapes)}")
    lines += [f"  {name} {memory.shapes[name]}: {how}" for name, how in memory.treatments.items()]
    lines.append(f"State: {memory.bytes:,} bytes")
    return "\n".join(lines)
