"""`Penalty`: the quadratic penalty of the finished tasks."""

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
from limpet.distributed.deepspeed import into_partitions, partitioned
from limpet.distributed.fsdp import (
    Sharding,
    distribute_like,
    is_sharded,
    processes_of,
    sharded_parameters,
)
from limpet.distributed.processes import Processes
from limpet.distributed.replicas import average_gradients
from limpet.errors import BadValueError, MismatchError, UnsupportedError
from limpet.estimators.base import Estimator
from limpet.estimators.diagonal_fisher import DiagonalFisher
from limpet.estimators.measuring import measure_model
from limpet.likelihoods import Likelihood
from limpet.penalty.anchoring import values_at_anchors, with_task
from limpet.penalty.description import describe
from limpet.penalty.formats import Saved, decode, encode
from limpet.penalty.importances import given_anchors, given_curvature
from limpet.penalty.matching import Matching
from limpet.penalty.monitor import Monitor
from limpet.penalty.preconditioning import Damping
from limpet.penalty.settings import Settings
from limpet.penalty.shards import unsharded
from limpet.penalty.state import State
from limpet.penalty.step import penalty_value
from limpet.support import headers
from limpet.support.arguments import check_number
from limpet.support.precision import wide_dtype
from limpet.terms import Curvature, Term
from limpet.weights.adapters import Adapted, FindAdapters, adapted_weights, names_to_hold
from limpet.weights.parameters import require_module, select

_LOAD_REMEDY = "Load it onto the model that it was saved for, and `release` {name!r} there."


class Penalty:
    """A quadratic penalty on changes to the weights that finished tasks depend on.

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
        self._model = model
        self._settings = Settings(estimator, decay, anchors, calibrate, adapters)
        self.strength = strength
        selection = None if parameters is None else list(select(model, parameters))
        self._matching = Matching(model, State(), selection)
        self._monitor = Monitor()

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
        return self._settings.estimator

    @property
    def tasks(self) -> int:
        """How many tasks have been consolidated."""
        return self._matching.state.tasks

    @property
    def state_bytes(self) -> int:
        """The size of the stored curvature and anchors."""
        return self._matching.state.bytes

    def __call__(self) -> Tensor:
        """The penalty as a scalar to add to the loss. It is zero before the first task."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)()
        matching, adapted = self._checked(bases=self._strength > 0)
        if self._strength and matching.state.held:
            return penalty_value(partial(matching.step.forms, self._strength, adapted))
        like = next(self._model.parameters(), torch.empty(0))
        return like.new_zeros((), dtype=wide_dtype(like), requires_grad=torch.is_grad_enabled())

    def backward(self, scale: float | Tensor = 1.0) -> None:
        """The fast form of `(scale * penalty()).backward()`: it adds straight into `.grad`.

        Call it once for each optimizer step, before clipping. Under loss scaling, call it after
        `scaler.unscale_`, or pass `scaler.get_scale()` as the scale. Under DeepSpeed, call it
        between `engine.backward` and `engine.step`, and it finds the loss scale itself. Under
        DistributedDataParallel every process calls it, and if their penalties differ, it averages.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.backward)(scale)
        weight = self._strength * check_number("scale", scale)
        matching, adapted = self._checked(bases=weight > 0)
        replicas = matching.unequal_replicas if weight else None
        if weight and matching.state.held:
            with into_partitions(partitioned(self._model)):
                matching.step.add_to_grads(weight, adapted)
        if replicas is not None:
            average_gradients(self._model.parameters(), replicas)
        return None

    def precondition(self, damping: Damping) -> None:
        """Shrink `.grad` in the directions that old tasks use, between `backward()` and `step()`.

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
        if self._settings.adapters is not None:
            raise UnsupportedError(
                "Gradients cannot be preconditioned with `adapters=`: the curvature belongs to the "
                "base weights, and the gradients to the factors. Use `backward`, or `penalty()`."
            )
        if partitioned(self._model):
            raise UnsupportedError(
                "DeepSpeed keeps a slice of each gradient in each process, and preconditioning "
                "needs the full gradient. Use `backward`, or `penalty()`."
            )
        matching, _ = self._checked()
        replicas = matching.unequal_replicas
        matching.preconditioner.apply(damping)
        if replicas is not None:
            average_gradients(self._model.parameters(), replicas)

    def consolidate(
        self,
        batches: Iterable[Batch],
        *,
        likelihood: Likelihood | None = None,
        forward: Forward | None = None,
        optimizer: Any = None,
        generator: torch.Generator | None = None,
        group: Any = None,
        whole_batches: bool = False,
        gather: str = "auto",
    ) -> None:
        """Measure a finished task's curvature at the present weights, and start holding them.

        The model, its gradients and torch's random stream are left as they were. If the call fails
        or is interrupted, so is the penalty.

        Args:
            batches: Any iterable of `x`, `(x, y, ...)` or Hugging Face mappings. One that cannot
                be cut into its examples, such as a graph or strings, is run uncut.
            likelihood: What the outputs mean. By default, `Categorical()`. Outputs that are a
                `torch.distributions` object need none.
            forward: `forward(model, batch)` returns `(outputs, targets)` or `(outputs, targets,
                mask)`, for a task's head, a subset of classes or several inputs. It is given slices
                of batches, and the model without compile or data-parallel wrappers. A mask may hold
                weights, each of which multiplies its prediction's curvature.
            optimizer: The one that trained the task, for `HessianFree("momentum")`.
            generator: The source of random subsets, sampled labels and starting vectors.
            group: A `torch.distributed` process group. Each of its processes passes its own shard,
                which may be empty, and all end with the state of all the data. If one fails, all
                raise. Without it, the call talks to no other process, unless `fully_shard` has
                sharded the model over some: then those are the group.
            whole_batches: Never cut a batch, so that its examples may be coupled, as they are by
                in-batch negatives or an expert's capacity.
            gather: How much of a sharded model is gathered to measure it: the `"model"`, or
                `"units"` one at a time, in a pass over the data each. `"auto"` takes what fits.
        """
        self._consolidate(
            self.estimator,
            # Scaling the true Fisher to an estimate of its own trace would only add noise.
            self._settings.calibrate and self.estimator != DiagonalFisher(),
            batches,
            processes_of(self._model, group),
            gather=gather,
            likelihood=likelihood,
            forward=forward,
            optimizer=optimizer,
            generator=generator,
            whole_batches=whole_batches,
        )

    def add(
        self,
        importances: Mapping[str, Tensor],
        *,
        anchors: Mapping[str, Tensor] | None = None,
        batches: Iterable[Batch] | None = None,
        likelihood: Likelihood | None = None,
        forward: Forward | None = None,
        generator: torch.Generator | None = None,
        whole_batches: bool = False,
    ) -> None:
        """Consolidate with a diagonal from elsewhere, such as Synaptic Intelligence's.

        `anchors` are the weights that its task ended with, by name, if those are not the present
        ones: a `state_dict` will do. The other keywords are as in `consolidate`, and only
        `calibrate=True` needs them.
        """
        if self._settings.calibrate and batches is None:
            raise BadValueError(
                "With calibrate=True, `add` needs the task's data to measure the Fisher's trace. "
                "Pass `batches=`."
            )
        processes = processes_of(self._model)
        with sharded_parameters(self._model), processes.all_or_none(), torch.inference_mode(False):
            curvature = given_curvature(self._model, importances, self._current().selection)
            if anchors is not None:
                anchors = given_anchors(self._model, anchors, curvature.names)
        return self._consolidate(
            curvature,
            self._settings.calibrate,
            batches,
            processes,
            anchors,
            likelihood=likelihood,
            forward=forward,
            optimizer=None,
            generator=generator,
            whole_batches=whole_batches,
        )

    def importance(self) -> dict[str, Tensor]:
        """A copy of the accumulated curvature's diagonal by parameter name, sharded as that is."""
        matching = self._current()
        parts = matching.state.importance(matching.weights)
        return {
            name: distribute_like(matching.parameters[name], part) for name, part in parts.items()
        }

    def terms(self) -> list[Term]:
        """The curvature that is held, to be read: under sharding, this process's shard of it."""
        return [term for held in self._current().state.held for term in held.terms]

    def shares(self) -> dict[str, float]:
        """The penalty's value by parameter name. It does not tell which layers cause the drift.

        A weight's share is `strength / 2 · Δᵀ (C Δ)` over its own entries, so the shares add up to
        `penalty()`. A bias that offsets its weight's change can have a share below zero. The
        curvature holds only near the anchors and leaves out how layers act together, so undoing
        the layer with the largest share may change next to nothing: test that with a `Drift`.
        """
        matching, adapted = self._checked()
        shares = dict.fromkeys(matching.state.shapes, 0.0)
        with torch.no_grad():
            for name, form in matching.step.forms(self._strength, adapted):
                shares[name] += float(form) / 2
        return shares

    def release(self, names: Iterable[str]) -> None:
        """Drop what is held for these parameters. A later task may hold them again."""
        listed = [names] if isinstance(names, str) else list(names)
        with sharded_parameters(self._model), torch.inference_mode(False):
            matching = self._matching.without(listed, anchors=self._settings.anchors)
        self._monitor.ignore(self._matching.state.shapes.keys() - matching.state.shapes.keys())
        self._matching = matching

    def describe(self) -> str:
        """The estimator and its settings, the tasks, how each parameter is treated, bytes held."""
        return describe(self._settings, self._matching.state, self._strength)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state: tensors and one string, so `torch.load(weights_only=True)` works.

        On a sharded model every process calls it, and each gets the full state.
        """
        processes_of(self._model).require_all("penalty.state_dict")
        return _copied(self._encoded())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the state with one from `state_dict`, on the terms of `load`."""
        needs_copy = isinstance(state, Mapping) and not is_sharded(self._model)
        self._load(lambda: _copied(state) if needs_copy else state, "The state")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state and settings as safetensors. The write is atomic.

        On a sharded model every process calls it with the same path, and the first writes it all.
        """
        processes = processes_of(self._model)
        processes.require_all("penalty.save")
        with processes.all_or_none():
            processes.require_same({"the path": os.fspath(path)}, "One file holds every shard.")
            encoded = self._encoded(to=processes.first)
            if processes.rank == 0:
                headers.write(encoded, Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the state with a saved one, keeping this penalty's strength.

        A file is refused, and the penalty left as it was, if it is damaged, does not fit the model,
        or has settings that give its curvature another meaning.
        """
        mapped = is_sharded(self._model)  # sharding copies what this process keeps
        self._load(partial(headers.read, Path(path), mapped=mapped), f"The file {path}")

    def __repr__(self) -> str:
        return f"Penalty({self.estimator!r}, strength={self._strength:g}, tasks={self.tasks})"

    def _current(self) -> Matching:
        with sharded_parameters(self._model):
            matching = self._matching.current()
            if matching.state.shards and not self._matching.state.shards:
                self._monitor.start(matching)  # `fully_shard` has replaced the parameters
        self._matching = matching
        return matching

    def _replace(self, matching: Matching) -> None:
        self._matching = matching
        self._monitor.start(matching)

    def _checked(self, *, bases: bool = True) -> tuple[Matching, Adapted]:
        """The state and the active adapters, after the checks that each step makes on the model."""
        with sharded_parameters(self._model):
            matching = self._current()
            held = matching.state.held
            adapted = adapted_weights(self._model, self._settings.adapters) if held else {}
            if bases:
                matching.bases.check()
            self._monitor.check(matching, adapted)
        return matching, adapted

    def _consolidate(
        self,
        recipe: Estimator | Curvature,
        calibrate: bool,
        batches: Iterable[Batch] | None,
        processes: Processes,
        anchors: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        model = self._model
        with sharded_parameters(model):
            with processes.all_or_none():
                processes.require_same(
                    self._settings.meaning() | {"the number of tasks": self.tasks},
                    "Create, consolidate and load the penalty alike in each.",
                )
                names = self._current().selection
                if isinstance(recipe, Curvature) and not calibrate:
                    curvature, frozen = recipe, list[str]()
                else:
                    if names is None and self._settings.adapters is not None:
                        names = names_to_hold(model, self._settings.adapters)
                    options["calibrate"] = calibrate
                    curvature, frozen = measure_model(
                        model, select(model, names), recipe, batches, processes, **options
                    )
                processes.agree()
                matching = with_task(
                    self._current(), self._settings, curvature, given=anchors, frozen=frozen
                )
            self._replace(matching)

    def _encoded(self, to: int | None = None) -> dict[str, Any]:
        """With `to`, a sharded state is gathered and encoded in the process of that rank alone."""
        notes = {
            "version": limpet.__version__,
            "strength": self._strength,
            "estimator": repr(self.estimator),
        }
        with sharded_parameters(self._model):
            state = unsharded(self._matching.renumbered().state, to=to)
        return {} if state.shards else encode(Saved(state, self._settings.meaning()), notes)

    def _load(self, read: Callable[[], Any], source: str) -> None:
        processes, selection = processes_of(self._model), self._matching.selection
        with sharded_parameters(self._model), torch.inference_mode(False):
            with processes.all_or_none():
                state = decode(read(), source, self._settings.meaning()).state
                if left_out := [
                    n for n in state.shapes if selection is not None and n not in selection
                ]:
                    raise MismatchError(
                        f"{source} holds {left_out[0]!r}, which this penalty's `parameters` leave "
                        "out. Include it, and `release` it after loading if it is not wanted."
                    )
                processes.require_same({"the loaded tasks": state.history}, "Give each the same.")
                matching = Matching(self._model, state, selection).current(_LOAD_REMEDY)
                matching.bases.check(all_rows=True)
            self._replace(matching)


def anchor_values(penalty: Penalty) -> list[tuple[Tensor, Tensor]]:
    """Each trainable parameter that moves a held weight, with its value at the latest anchor.

    Of a sharded parameter, both are this process's shard. The parameters may be written to.
    """
    if (sharding := Sharding.of(penalty.model)) is not None:
        sharding.reshard()
    return values_at_anchors(*penalty._checked())


def unit_value(penalty: Penalty) -> float:
    """The penalty's value at strength 1. On a sharded model, every process calls it."""
    matching, adapted = penalty._checked()
    with torch.no_grad():
        forms = partial(matching.step.forms, 1.0, adapted)
        return float(penalty_value(forms)) if matching.state.held else 0.0


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in state.items()}
