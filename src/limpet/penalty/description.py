"""The text of `Penalty.describe`."""

from limpet.estimators.calibration import EXAMPLES
from limpet.penalty.settings import Settings
from limpet.penalty.state import State

_ANCHORS = {
    "latest": "every term is centred on the weights that the latest task ended with",
    "each": "each term is centred on the weights that its own task ended with",
}


def describe(settings: Settings, state: State, strength: float) -> str:
    lines = [
        f"Estimator: {settings.estimator!r}",
        settings.estimator.describe(),
        f"Penalty: strength={strength:g}, decay={settings.decay:g}, anchors={settings.anchors!r}, "
        f"calibrate={settings.calibrate}",
        "It is strength / 2 times the sum over tasks of each task's quadratic form, multiplied by "
        f"the decay for every later task; {_ANCHORS[settings.anchors]}.",
    ]
    if settings.calibrate:
        lines.append(
            "Each task's curvature is scaled to the trace of the true Fisher, estimated on up to "
            f"{EXAMPLES:,} examples."
        )
    if settings.adapters is not None:
        lines.append("A weight with adapters is held together with the change that they make.")

    lines.append(f"Tasks: {state.tasks}")
    first = 1
    for summary, count in state.history:
        tasks = f"{first}" if count == 1 else f"{first} to {first + count - 1}"
        lines.append(f"  {tasks}: {summary}")
        first += count
    lines.append(f"Parameters held: {len(state.shapes)}")
    lines += [f"  {name} {state.shapes[name]}: {how}" for name, how in state.treatments.items()]
    lines.append(f"State: {state.bytes:,} bytes")
    return "\n".join(lines)
