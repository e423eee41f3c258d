"""Forward passes that allow several backward passes, whatever their custom functions do.

A custom backward may overwrite what it saved, or run a backward pass of its own into `.grad`. Each
kind of function is tried once. After one that does either, every backward pass gets a forward pass
of its own, and `.grad` is read too.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from limpet.data.batches import Batch
from limpet.errors import UnsupportedError
from limpet.gradients.backward import send_to_parameters
from limpet.gradients.graph import Graph, Node
from limpet.gradients.probe import noise
from limpet.gradients.workarounds import Gradients, add_workarounds
from limpet.likelihoods import Distribution
from limpet.task import Task

_NUMBERS_COMPARED = 4096
_NOISE_MARGIN = 8


class Run:
    """One forward pass. If it has a `problem`, only `gradients` may run a backward pass."""

    def __init__(self, task: Task, batch: Batch, problem: str | None = None) -> None:
        self._task = task
        self._batch = batch
        self.problem = problem
        self._states = None if problem is None else _random_states(task)
        self._used = False
        self.distribution, self.graph = self._forward()

    def _forward(self) -> tuple[Distribution, Graph]:
        with torch.enable_grad():
            distribution = self._task.distribution(self._batch)
        graph = Graph(distribution.outputs)
        graph.refuse_hidden_parameters()
        add_workarounds(graph)
        return distribution, graph

    @property
    def outputs(self) -> Tensor:
        return self.distribution.outputs

    def gradients(
        self, vector: Tensor, names: Iterable[str], receive: Callable[[str, Tensor], None]
    ) -> None:
        """Call `receive` with each named parameter's gradient of `(vector * outputs).sum()`."""
        outputs, graph = self.outputs, self.graph
        if self._used and self._states is not None:
            for restore in self._states:  # for the same noise, if the model draws any
                restore()
            distribution, graph = self._forward()
            outputs = distribution.outputs
        self._used = True
        parameters = {name: self._task.parameters[name] for name in names}
        send_to_parameters(
            outputs,
            vector,
            parameters,
            receive,
            rescale=graph.has_float16,
            through=graph.custom if self.problem else (),
            read_grad=self.problem is not None,
        )


def _random_states(task: Task) -> list[Callable[[], None]]:
    states = [partial(torch.set_rng_state, torch.get_rng_state())]
    for device in {parameter.device for parameter in task.model.parameters()}:
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            states.append(partial(module.set_rng_state, module.get_rng_state(device), device))
    return list(states)


class Runs:
    """A context that makes runs. Once there is a custom function, `.grad` is saved and cleared."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._stack = ExitStack()
        self._trainable: list[Tensor] | None = None
        self._repeatable: set[str] = set()
        self._problem: str | None = None

    def __enter__(self) -> "Runs":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if error is None and self._problem is None and self._filled():
                raise UnsupportedError(
                    "A custom backward of the model fills `.grad` itself, but not on the first "
                    "batch, so some gradients were missed. Put a batch that takes that path first."
                )

    def run(self, batch: Batch) -> Run:
        if self._problem is None:
            run = Run(self._task, batch)
            untried = [node for node in run.graph.custom if node.name() not in self._repeatable]
            if not untried or self._is_repeatable(run, batch, untried):
                return run
            del run, untried
        elif self._task.is_whole(batch):
            self._task.distribution(batch)  # the run that counted it, which cannot be replayed
        return Run(self._task, batch, self._problem)

    def _filled(self) -> bool:
        return any(parameter.grad is not None for parameter in self._trainable or ())

    def _is_repeatable(self, run: Run, batch: Batch, untried: list[Node]) -> bool:
        if self._trainable is None:
            self._trainable = [p for p in self._task.model.parameters() if p.requires_grad]
            self._stack.enter_context(_saved_gradients(self._trainable))
        names = ", ".join(sorted({node.name() for node in untried}))
        vector = noise(run.outputs.shape, run.outputs, torch.Generator().manual_seed(0))
        vector /= max(1, vector[0].numel()) ** 0.5
        first, reached = self._trial(run, vector)
        if self._filled():
            for parameter in self._trainable:
                parameter.grad = None
            self._problem = f"a custom backward ({names}) fills `.grad` itself"
            return False
        try:
            gap = _gap(first, self._trial(run, vector)[0])
        except torch.OutOfMemoryError:
            raise
        except Exception:  # it has freed something
            gap = float("inf")
        if gap > 0 and not gap <= _NOISE_MARGIN * self._rounding(batch, vector):
            self._problem = f"a custom backward ({names}) cannot be run twice"
            return False
        self._repeatable |= reached  # a backward that returned only zeros is tried again
        return True

    def _trial(self, run: Run, vector: Tensor) -> tuple[list[Tensor], set[str]]:
        """Some numbers of each gradient and of each custom backward's results."""
        samples: list[Tensor] = []
        reached: set[str] = set()

        def sample(values: Tensor) -> None:
            flat = values.to_dense().reshape(-1)
            some = flat[:: len(flat) // _NUMBERS_COMPARED | 1]
            samples.append(torch.cat([some, flat.abs().mean(0, keepdim=True)]).cpu().double())

        def record(name: str, results: Gradients, _: Gradients) -> None:
            for result in results:
                if result is not None and result.is_floating_point() and result.numel():
                    sample(result)
                    reached.update([name] if samples[-1].any() else [])

        with ExitStack() as stack:
            for node in run.graph.custom:
                stack.enter_context(node.register_hook(partial(record, node.name())))
            send_to_parameters(
                run.outputs,
                vector,
                self._task.parameters,
                lambda _, gradient: sample(gradient),
                rescale=False,
                through=run.graph.custom,
            )
        return samples, reached

    def _rounding(self, batch: Batch, vector: Tensor) -> float:
        """How far two first backward passes differ, as after atomic adds."""
        states, trials = _random_states(self._task), []
        for _ in range(2):
            for restore in states:
                restore()
            trials.append(self._trial(Run(self._task, batch), vector)[0])
        return min(_gap(*trials), 1e-2)


def _gap(first: list[Tensor], second: list[Tensor]) -> float:
    if list(map(len, first)) != list(map(len, second)):
        return float("inf")
    pairs = [
        (a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in zip(first, second, strict=True)
    ]
    # A gradient that is zero but for rounding is judged on the others' scale.
    floor = 1e-3 * max((float(a.abs().max()) for a, _ in pairs), default=0) + 1e-300
    return max((float((a - b).abs().max() / (a.abs().max() + floor)) for a, b in pairs), default=0)


@contextmanager
def _saved_gradients(parameters: list[Tensor]) -> Iterator[None]:
    """Also the hooks on `.grad`, with which an optimizer can step inside the backward pass."""
    with ExitStack() as stack:
        for parameter in parameters:
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
            if hooks := parameter._post_accumulate_grad_hooks:
                stack.callback(hooks.update, hooks.copy())
                hooks.clear()
        yield
