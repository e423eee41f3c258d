"""A run's state after a training step, in one safetensors file."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from limpet.errors import MismatchError
from limpet.lab.benchmarks.examples import Stream
from limpet.lab.benchmarks.tasks import Task
from limpet.lab.settings import Settings
from limpet.support import headers

MIN_SECONDS_BETWEEN_SAVES = 5.0
_RUN_TIME_PER_SAVE_TIME = 100


class Checkpoint:
    def __init__(self, path: Path, settings: Settings) -> None:
        self._path, self._settings = path, json.dumps(settings.to_dict(), sort_keys=True)
        self._due = time.monotonic() + MIN_SECONDS_BETWEEN_SAVES
        self.saved = headers.read(path) if path.exists() else {}
        """The state that the run resumes from."""
        if path.exists() and self.saved.get("settings") != self._settings:
            raise MismatchError(
                f"{path} is not a checkpoint of these settings. Delete it, or name another file."
            )

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def save_if_due(self, state: Callable[[], Mapping[str, Any]]) -> None:
        if (start := time.monotonic()) < self._due:
            return
        # Copies, since safetensors refuses tensors that share memory.
        copies = {k: v if isinstance(v, str) else v.detach().clone() for k, v in state().items()}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        headers.write({"settings": self._settings, **copies}, self._path)
        pause = _RUN_TIME_PER_SAVE_TIME * (time.monotonic() - start)
        self._due = time.monotonic() + min(max(MIN_SECONDS_BETWEEN_SAVES, pause), 600)


class Generators:
    """Every random generator that training draws from."""

    def __init__(self, own: Sequence[torch.Generator], tasks: Sequence[Task]) -> None:
        device = tasks[0].train.labels.device
        gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._torch = [*own, torch.default_generator, *gpus]
        inputs = [task.train.inputs for task in tasks]
        self._numpy = [each.draws.bit_generator for each in inputs if isinstance(each, Stream)]

    def state_dict(self) -> dict[str, Any]:
        state = {str(index): each.get_state() for index, each in enumerate(self._torch)}
        return {**state, "numpy": json.dumps([each.state for each in self._numpy])}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for index, generator in enumerate(self._torch):
            if str(index) in state:  # a run that began on a CPU has no state for a GPU
                generator.set_state(state[str(index)].clone())
        for each, saved in zip(self._numpy, json.loads(state["numpy"]), strict=True):
            each.state = saved
