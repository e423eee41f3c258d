"""Running a model for its reference predictions, and for their divergence later."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
from torch import nn
from tqdm import tqdm

from limpet.data import embeddings, huggingface
from limpet.data.batches import Batch, Whole, count_examples, is_empty, take
from limpet.data.nesting import tensors, to_device
from limpet.data.packing import unpacked
from limpet.data.predictions import Forward, Prediction
from limpet.distributed.gathering import whole_weights
from limpet.drift import passes
from limpet.drift.causal_lm import CausalLM
from limpet.drift.micro_batches import MicroBatch
from limpet.drift.outcomes import Outcomes, Rows, kept_outcomes
from limpet.drift.passes import Pass, Selection
from limpet.drift.references import Embeddings, Outputs, compare_embeddings, reference_of
from limpet.drift.statistics import Divergences
from limpet.errors import MismatchError, NotFiniteError, UnsupportedError
from limpet.likelihoods import UNDECLARED, Categorical, Likelihood, Similarities, bind
from limpet.likelihoods.categorical import Softmax
from limpet.support.modes import evaluating, every_module
from limpet.support.shapes import few_shapes
from limpet.task.checkpointing import Context, checkpoints_in_force
from limpet.task.cutting import Cutting
from limpet.task.running import Runner

_CPU_OUTPUTS, _ACCELERATOR_OUTPUTS = 2**24, 2**26
_CPU = torch.device("cpu")
_OF_TOKENS = (Categorical(), Categorical(dim=-1), Categorical(dim=2))


class Evaluator:
    """All but `running` must be called inside it."""

    def __init__(self, model: nn.Module, likelihood: Likelihood, forward: Forward | None) -> None:
        self._model, self._likelihood = model, likelihood
        self._runner = Runner(model, forward)
        self._causal_lm: CausalLM | None = None
        self._is_examined = self._has_run = False
        self._writes_buffers: bool | None = None
        self._spread: float | None = None  # outputs for each entry of the inputs: the vocabulary

    def for_model(self, model: nn.Module) -> "Evaluator":
        return Evaluator(model, self._likelihood, self._runner.forward)

    @contextmanager
    def running(self, model: nn.Module, *, in_step: bool = False) -> Iterator[None]:
        """With a graph if `in_step`, where all processes make the same passes, as FSDP needs."""
        graph = in_step and torch.is_grad_enabled()
        if in_step and not self._is_examined:
            with self.running(model):
                pass
        with ExitStack() as stack:
            if not in_step:
                stack.enter_context(whole_weights(model))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(graph))
            written = stack.enter_context(evaluating(model, self._writes_buffers is not False))
            if self._runner.forward is None and self._likelihood in _OF_TOKENS:
                self._causal_lm = CausalLM.of(self._model)
            if self._runner.forward is None:
                huggingface.shifts_labels(self._model)
            self._is_examined = True
            shapes: Context = partial(few_shapes, model) if self._causal_lm else nullcontext
            stack.enter_context(shapes())
            if graph:
                stack.enter_context(checkpoints_in_force(model, later=shapes))
            if graph and any(isinstance(module, nn.RNNBase) for module in every_module(model)):
                # cuDNN's recurrent layers have no backward pass in evaluation mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield
        if self._has_run:
            self._writes_buffers = self._writes_buffers or bool(written)

    def references(
        self, batches: Iterable[Batch], whole_batches: bool, rank: int
    ) -> list[MicroBatch]:
        cutting = Cutting(self._runner, whole_batches=whole_batches)
        generator = torch.Generator().manual_seed(rank)
        found, texts = dict[int, list[MicroBatch]](), dict[int, Batch]()
        parts = (
            to_device(batch, _CPU, copy=True, widened=False)
            for given in progress(batches, "reference predictions", rank)
            for batch in unpacked(given, pad=self._runner.forward is None)
            if not is_empty(batch)
        )
        for place, batch in enumerate(parts):
            if whole_batches or not self._is_text(batch):
                found[place] = list(self._references(batch, cutting, generator))
            elif (has_targets := huggingface.next_tokens(batch)[1].any(1)).any():
                texts[place] = take(batch, has_targets.nonzero().flatten())
        references = self._text_references(list(texts.values()), generator, rank)
        for (place, batch), reference in zip(texts.items(), references, strict=True):
            found[place] = [MicroBatch(batch, reference)]
        every = [part for place in sorted(found) for part in found[place]]
        if all(isinstance(part.reference, Embeddings) for part in every):
            return every
        return [_as_logits(part) for part in every]

    def plan(self, chosen: Selection, *, few: bool) -> list[Pass]:
        """With `few`, micro-batches are joined where they can be."""
        if any(isinstance(part.reference, Embeddings) for _, part in chosen):
            return passes.of_embeddings(chosen)
        texts = [(start, part) for start, part in chosen if self._has_text(part)]
        others = [(start, part) for start, part in chosen if not self._has_text(part)]
        planned = passes.of_batches(others, join=few and self._runner.forward is None)
        if self._causal_lm is not None:
            planned += passes.of_texts(texts, self._causal_lm.device, few=few)
        return planned

    def compare(self, one: Pass, *, details: bool = False, one_call: bool = False) -> Divergences:
        (first, *_), likelihood = one.parts, self._likelihood
        if isinstance(first.reference, Embeddings):
            then = [part.reference.values[0] for part in one.parts]
            now = [self.predict(part.batch).outputs for part in one.parts]
            likelihood = likelihood if isinstance(likelihood, Similarities) else Similarities()
            return compare_embeddings(then, now, likelihood, details)
        if not isinstance(first.reference, Outcomes):
            return first.reference.compare(likelihood, self.predict(first.batch), details)
        if self._is_text(first.batch):
            return first.reference.compare(self._text_rows(first.batch, one_call), details)
        if not isinstance(softmax := bind(likelihood, self.predict(first.batch)), Softmax):
            raise MismatchError("The reference is a softmax, and the model's outputs are not.")
        return first.reference.compare(Rows.of(softmax), details)

    def predict(self, batch: Batch) -> Prediction:
        self._seed()
        unknown, graph = self._runner.sources is None, torch.is_grad_enabled()
        with torch.set_grad_enabled(graph or unknown or self._runner.trace.differentiates):
            prediction = self._runner.predict(batch, widened=False)
        return prediction if graph else prediction.detached()

    def _seed(self) -> None:
        """A model that is random even in evaluation mode gets the same noise each time."""
        self._has_run = True
        torch.default_generator.manual_seed(0)
        if (device := next(self._model.parameters()).device).type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)

    def _is_text(self, batch: Batch) -> bool:
        return self._causal_lm is not None and passes.is_plain_text(batch)

    def _has_text(self, part: MicroBatch) -> bool:
        return isinstance(part.reference, Outcomes) and self._is_text(part.batch)

    def _text_rows(self, batch: Batch, one_call: bool = False) -> Rows:
        assert self._causal_lm is not None
        self._seed()
        return self._causal_lm.rows(batch, one_call=one_call)

    def _text_references(
        self, batches: list[Batch], generator: torch.Generator, rank: int
    ) -> list[Outcomes]:
        """Grouped as `plan` groups them, so that an unchanged model rounds alike."""
        if self._causal_lm is None:
            return []
        counted = [huggingface.next_tokens(batch)[1] for batch in batches]
        texts = [take(b, slice(i, i + 1)) for b in batches for i in range(count_examples(b))]
        kept = [kept_outcomes(each, self._causal_lm.classes) for each in counted]
        shapes = [
            (k, n) for k, each in zip(kept, counted, strict=True) for n in passes.lengths(each)
        ]
        groups = list(passes.text_groups(shapes, self._causal_lm.device))
        found: dict[int, Outcomes] = {}
        shown = progress(groups, "reference predictions", rank)
        for width, alike in groupby(shown, lambda group: shapes[group[0]][0]):
            order, parts = [], []
            for group in alike:
                rows = self._text_rows(passes.join_texts([texts[i] for i in group]))
                parts.append(Outcomes.of(rows, generator, width))
                order += group
            joined = Outcomes.join(parts).cpu()
            if not joined.values[2].isfinite().all():
                raise not_finite()
            found |= zip(order, joined.split(), strict=True)
        each = (found[i] for i in range(len(texts)))
        whole = [Outcomes.join([next(each) for _ in rows]) for rows in counted]
        return [replace(w, values=[c, *w.values[1:]]) for w, c in zip(whole, counted, strict=True)]

    def _references(
        self, batch: Batch, cutting: Cutting, generator: torch.Generator
    ) -> Iterator[MicroBatch]:
        for part in self._cut(batch, cutting):
            prediction = self.predict(part)
            if self._are_embeddings(prediction):
                if prediction.mask is not None:
                    raise UnsupportedError("The drift of embeddings takes no mask. Return none.")
                yield MicroBatch(part, Embeddings([prediction.outputs.to("cpu", copy=True)]))
            elif reference := reference_of(prediction, self._likelihood, generator):
                yield MicroBatch(part, reference)
            del prediction  # and its logits, before the next are made

    def _are_embeddings(self, prediction: Prediction) -> bool:
        if self._likelihood is not UNDECLARED or prediction.distribution is not None:
            return isinstance(self._likelihood, Similarities)
        outputs = prediction.outputs
        if prediction.problem_type is None and outputs.ndim == 2 and prediction.mask is None:
            return embeddings.have_unit_length(outputs)
        return prediction.problem_type == "embedding"

    def _cut(self, batch: Batch, cutting: Cutting) -> list[Batch]:
        """Where its outputs would be large."""
        with torch.enable_grad():  # the model may take gradients itself
            batch = cutting.prepare(batch, widened=False)
        self._runner.clear()
        if isinstance(batch, Whole):
            return [batch]
        each = max(tensor.shape[1:].numel() for tensor in tensors(batch))
        if self._spread is None:
            self._spread = self.predict(take(batch, slice(1))).outputs.numel() / max(each, 1)
        most = _CPU_OUTPUTS if next(self._model.parameters()).is_cpu else _ACCELERATOR_OUTPUTS
        size = max(1, int(most / max(self._spread * each, 1)))
        return [take(batch, slice(i, i + size)) for i in range(0, count_examples(batch), size)]


def _as_logits(part: MicroBatch) -> MicroBatch:
    """A few logits may have had unit length by chance."""
    is_misread = isinstance(part.reference, Embeddings)
    return replace(part, reference=Outputs(part.reference.values)) if is_misread else part


def progress(items: Iterable[Batch], activity: str, rank: int) -> Iterable[Batch]:
    return tqdm(items, f"limpet: {activity}", disable=bool(rank) or None, delay=2, leave=False)


def not_finite() -> NotFiniteError:
    return NotFiniteError(
        "The outputs hold NaN or infinity. Check the data, and whether training diverged."
    )
