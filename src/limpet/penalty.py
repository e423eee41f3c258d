"""The one object with state."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import limpet
from limpet.data.batches import Batch
from limpet.data.predictions import Forward
from limpet.estimators.base import Estimator, require_estimator
from limpet.estimators.calibration import calibrated
from limpet.estimators.diagonal_fisher import DiagonalFisher
from limpet.estimators.measuring import measure
from limpet.likelihoods import Likelihood
from limpet.state.description import describe
from limpet.state.encoding import UnreadableState, decode, encode
from limpet.state.files import read_state, write_state
from limpet.state.hold import Hold
from limpet.state.importances import given_curvature
from limpet.state.memory import Memory
from limpet.state.preconditioning import Damping
from limpet.support.arguments import check_choice, check_number
from limpet.support.precision import wide_dtype
from limpet.support.processes import Processes
from limpet.task import Task, open_task
from limpet.terms.curvature import Curvature, all_finite
from limpet.weights.adapters import FindAdapters, adapted_weights, merged, names_to_hold
from limpet.weights.parameters import named_parameters, require_module, select

_LOAD_REMEDY = "Load it onto the model that it was saved for, and `release` {name!r} there."


class Penalty:
    """Holds on to the weights that finished tasks depend on.

    After tasks 1..T, with the curvature C_t of each and its anchor a_t:

        penalty(θ) = strength / 2 · Σ_t decay^(T−t) · (θ − a_t)ᵀ C_t (θ − a_t)

    Like an optimizer, it never wraps or alters the model. Parameters are matched by name: a new one
    is free, a grown one is held on its old part, and one that shrank or went missing is an error.

    Args:
        model: Any module whose examples are independent of each other.
        estimator: How C_t is measured, such as `DiagonalFisher()`.
        strength: The weight of the penalty. It can be changed between steps.
        decay: From 0 to 1: what older tasks are multiplied by when a new one is added.
        anchors: `"latest"` centres every term on the weights after the latest task (online EWC),
            and `"each"` centres it on those after its own task (the original EWC).
        calibrate: Scale each C_t to the trace of the true Fisher, so that a strength means the same
            for every estimator.
        parameters: The names to hold, frozen ones allowed. By default, every trainable parameter.
        adapters: A function that lists a model's `Adapter`s, such as
            `limpet.integrations.peft.lora_adapters`. Each base weight is then measured, and held
            together with the change that its adapters make, in place of their factors.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> x, y = torch.randn(8, 4), torch.randint(3, (8,))
        >>> penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=100.0)
        >>> penalty.consolidate([(x, y)])  # when a task is finished
        >>> loss = torch.nn.functional.cross_entropy(model(x), y) + penalty()

    Reference: Kirkpatrick et al., "Overcoming catastrophic forgetting in neural networks", 2017;
    Schwarz et al., "Progress & compress", 2018.
    """

    def __init__(
        self,
        model: nn.Module,
        estimator: Estimator,
        *,
        strength: float,
        decay: float = 1.0,
        anchors: str = "latest",
        calibrate: bool = False,
        parameters: Iterable[str] | None = None,
        adapters: FindAdapters | None = None,
    ) -> None:
        require_module(model)
        require_estimator(estimator)
        check_choice("anchors", anchors, ["latest", "each"])
        check_choice("calibrate", calibrate, [False, True])
        self._merged = bool(estimator.meaning().get("merge"))
        if self._merged and anchors == "each":
            raise ValueError(
                'A merged Kronecker term has a single anchor, so it cannot take anchors="each". '
                'Use anchors="latest", or merge=False.'
            )
        if adapters is not None and not callable(adapters):
            raise TypeError(
                "`adapters` must be a function of the model, since adapters come and go, but got "
                f"a {type(adapters).__name__}. Pass `adapters=lora_adapters`, without calling it."
            )
        if adapters is not None and estimator.reads_momentum:
            raise ValueError(
                "With `adapters=`, the base weights are measured, and no optimizer has momentum "
                'for those. Use HessianFree("eigenvector"), or a Fisher.'
            )
        self._model = model
        self._adapters = adapters
        self._estimator = estimator
        self.strength = strength
        self._decay = check_number("decay", decay, most=1)
        self._anchors = anchors
        self._calibrate = calibrate
        selection = None if parameters is None else list(select(model, parameters))
        self._hold = Hold(model, Memory(), selection, {})

    @property
    def strength(self) -> float:
        """The weight of the penalty. Assign to it to change it."""
        return self._strength

    @strength.setter
    def strength(self, strength: float) -> None:
        self._strength = check_number("strength", strength)

    @property
    def model(self) -> nn.Module:
        """The model whose weights are held."""
        return self._model

    @property
    def estimator(self) -> Estimator:
        """How the curvature is measured."""
        return self._estimator

    @property
    def tasks(self) -> int:
        """How many tasks have been consolidated."""
        return self._hold.memory.tasks

    @property
    def state_bytes(self) -> int:
        """The size of the stored curvature and anchors."""
        return self._hold.memory.bytes

    def __call__(self) -> Tensor:
        """The penalty as a scalar to add to the loss. It is zero before the first task."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)()
        quadratic = self._current().quadratic
        if self._strength and quadratic.names:
            return quadratic.value(self._strength, adapted_weights(self._model, self._adapters))
        like = next(self._model.parameters(), torch.empty(0))
        return like.new_zeros((), dtype=wide_dtype(like), requires_grad=torch.is_grad_enabled())

    def backward(self, scale: float | Tensor = 1.0) -> None:
        """The fast form of `(scale * penalty()).backward()`: it adds straight into `.grad`.

        Call it once for each optimizer step, before clipping. Under loss scaling, call it after
        `scaler.unscale_`, or pass `scaler.get_scale()` as the scale.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.backward)(scale)
        weight = self._strength * check_number("scale", scale)
        quadratic = self._current().quadratic
        if weight:
            quadratic.add_to_grads(weight, adapted_weights(self._model, self._adapters))
        return None

    def precondition(self, damping: Damping) -> None:
        """Turn `.grad` away from what old tasks use. Call it between `backward()` and `step()`.

        A factored layer's gradient is multiplied by `(I + S / damping)⁻¹`, where S is the decayed
        sum of the tasks' input factors. Where the curvature is a diagonal c, it is divided by
        `1 + c / damping`. The strength does not enter. It suits SGD, with or without momentum; Adam
        rescales each weight's step and so undoes much of it.

        Args:
            damping: One positive number, or one for each layer (each module that has parameters to
                hold), as a list in the model's order or by module name. Smaller protects more.

        Reference: Zeng et al., "Continual learning of context-dependent processing in neural
        networks", 2019; Kao et al., "Natural continual learning", 2021.
        """
        if self._adapters is not None:
            raise ValueError(
                "Gradients cannot be preconditioned with `adapters=`: the curvature belongs to the "
                "base weights, and the gradients to the factors. Use `backward`, or `penalty()`."
            )
        self._current().preconditioner.apply(damping)

    def consolidate(
        self,
        batches: Iterable[Batch],
        *,
        likelihood: Likelihood | None = None,
        forward: Forward | None = None,
        optimizer: Any = None,
        generator: torch.Generator | None = None,
        group: Any = None,
    ) -> None:
        """Measure a finished task's curvature at the present weights, and start holding them.

        The model, its gradients and torch's random stream are left as they were. If the call fails
        or is interrupted, so is the penalty.

        Args:
            batches: Any iterable of `x`, `(x, y, ...)` or Hugging Face mappings.
            likelihood: What the outputs mean. By default, `Categorical()`.
            forward: `forward(model, batch)` returns `(outputs, targets)` or `(outputs, targets,
                mask)`, for a task's head, a subset of classes or several inputs. It is given slices
                of batches, and the model without compile or data-parallel wrappers.
            optimizer: The one that trained the task, for `HessianFree("momentum")`.
            generator: The source of random subsets, sampled labels and starting vectors.
            group: A `torch.distributed` process group. Each of its processes passes its own shard,
                which may be empty, and all end with the state of the whole data. If one fails, all
                raise. Without it, the call talks to no other process.
        """
        self._consolidate(
            partial(measure, self._estimator),
            # Scaling the true Fisher to an estimate of its own trace would only add noise.
            self._calibrate and self._estimator != DiagonalFisher(),
            batches,
            Processes(group),
            likelihood=likelihood,
            forward=forward,
            optimizer=optimizer,
            generator=generator,
        )

    def add(
        self,
        importances: Mapping[str, Tensor],
        *,
        batches: Iterable[Batch] | None = None,
        likelihood: Likelihood | None = None,
        forward: Forward | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        """Consolidate with a diagonal from elsewhere, such as Synaptic Intelligence's.

        The keywords are as in `consolidate`. Only `calibrate=True` needs them.
        """
        if self._calibrate and batches is None:
            raise ValueError(
                "With calibrate=True, `add` needs the task's data to measure the Fisher's trace. "
                "Pass `batches=`."
            )
        selection = self._current().selection
        with torch.inference_mode(False):
            curvature = given_curvature(self._model, importances, selection)
        if not self._calibrate:
            self._hold = self._with_task(curvature)
            return None
        return self._consolidate(
            lambda _: curvature,
            True,
            batches,
            Processes(),
            likelihood=likelihood,
            forward=forward,
            optimizer=None,
            generator=generator,
        )

    def importance(self) -> dict[str, Tensor]:
        """A copy of the accumulated curvature's diagonal, by parameter name."""
        hold = self._current()
        return hold.memory.importance(hold.parameters)

    def release(self, names: Iterable[str]) -> None:
        """Forget what is held for these parameters. A later task may hold them anew."""
        listed = [names] if isinstance(names, str) else list(names)
        with torch.inference_mode(False):
            self._hold = self._hold.without(listed, anchors=self._anchors, merged=self._merged)

    def describe(self) -> str:
        """The estimator and its settings, the tasks, how each parameter is treated, bytes held."""
        return describe(
            self._estimator,
            self._hold.memory,
            strength=self._strength,
            decay=self._decay,
            anchors=self._anchors,
            calibrate=self._calibrate,
            adapters=self._adapters is not None,
        )

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state: tensors and one string, so `torch.load(weights_only=True)` works."""
        return _copied(self._encoded())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state with one from `state_dict`, on the terms of `load`."""
        self._load(lambda: _copied(state) if isinstance(state, Mapping) else state, "The state")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state and settings as safetensors. An old file stays whole until replaced."""
        write_state(self._encoded(), Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the state with a saved one, keeping this penalty's strength.

        A file is refused, and the penalty left as it was, if it is damaged, does not fit the model,
        or has settings that give its curvature another meaning.
        """
        self._load(partial(read_state, Path(path)), f"The file {path}")

    def __repr__(self) -> str:
        return f"Penalty({self._estimator!r}, strength={self._strength:g}, tasks={self.tasks})"

    def _current(self) -> Hold:
        self._hold = self._hold.matched()
        return self._hold

    def _consolidate(
        self,
        measure_task: Callable[[Task], Curvature],
        calibrate: bool,
        batches: Iterable[Batch] | None,
        processes: Processes,
        **options: Any,
    ) -> None:
        with processes.all_or_none():
            processes.require_same(
                self._settings() | {"the number of tasks": self.tasks},
                "Create, consolidate and load the penalty alike in each.",
            )
            names = self._current().selection
            if names is None and self._adapters is not None:
                names = names_to_hold(self._model, self._adapters)
            parameters = select(self._model, names)
            with open_task(self._model, parameters, batches, processes, **options) as task:
                curvature = calibrated(measure_task, task) if calibrate else measure_task(task)
            hold = self._with_task(curvature)
        self._hold = hold

    def _with_task(self, curvature: Curvature) -> Hold:
        hold = self._current()
        adapted = adapted_weights(self._model, self._adapters)
        with torch.inference_mode(False), torch.no_grad():
            parameters = {
                name: merged(parameter, adapted)
                for name, parameter in (named_parameters(self._model) | hold.parameters).items()
            }
        for name in curvature.treatments:
            if not all_finite(parameters[name].detach()):
                raise ValueError(
                    f"The parameter {name!r} holds NaN or infinity, so it cannot be an anchor. "
                    "Training has diverged: lower the learning rate or the strength."
                )
        with torch.inference_mode(False), torch.no_grad():
            memory = hold.memory.after(
                curvature, parameters, decay=self._decay, anchors=self._anchors, merged=self._merged
            )
        return Hold(self._model, memory, hold.selection, {}).matched()

    def _settings(self) -> dict[str, Any]:
        return {
            "estimator": type(self._estimator).__name__,
            **self._estimator.meaning(),
            "decay": self._decay,
            "anchors": self._anchors,
            "calibrate": self._calibrate,
            **({} if self._adapters is None else {"adapters": True}),
        }

    def _encoded(self) -> dict[str, Any]:
        notes = {
            "version": limpet.__version__,
            "strength": self._strength,
            "estimator": repr(self._estimator),
        }
        return encode(self._hold.renumbered().memory, self._settings(), notes)

    def _load(self, read: Callable[[], Mapping[str, Any]], source: str) -> None:
        try:
            with torch.inference_mode(False):
                memory = decode(read(), self._settings())
        except UnreadableState as error:
            raise ValueError(f"{source} {error}") from error
        selection = self._hold.selection
        for name in memory.shapes:
            if selection is not None and name not in selection:
                raise ValueError(
                    f"{source} holds {name!r}, which this penalty's `parameters` leave out. "
                    "Include it, and `release` it after loading if it is not wanted."
                )
        self._hold = Hold(self._model, memory, selection, {}).matched(_LOAD_REMEDY)


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in state.items()}
