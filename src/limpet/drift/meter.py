"""Running the model on remembered batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data.batches import Batch, Whole, count_examples, is_empty, take
from limpet.data.nesting import tensors, to_device
from limpet.data.packing import unpacked
from limpet.data.predictions import Forward, Prediction
from limpet.distributed.fsdp import is_sharded, processes_of
from limpet.distributed.gathering import whole_weights
from limpet.distributed.processes import Processes
from limpet.drift import pieces, together
from limpet.drift.memories import Sums, remember
from limpet.drift.pieces import Piece
from limpet.errors import BadValueError, UnsupportedError
from limpet.likelihoods import Categorical, Likelihood, Loss
from limpet.support import headers
from limpet.support.arguments import check_choice, check_count
from limpet.support.modes import evaluating
from limpet.support.progress import Progress
from limpet.task.cutting import Cutting
from limpet.task.finished import check_data_arguments
from limpet.task.running import Runner
from limpet.weights.parameters import require_module, unwrap

_OUTPUTS_AT_ONCE = 2**24
_CPU = torch.device("cpu")


class Drift:
    """Remembers what a model predicts now, to tell later how much it has forgotten.

        drift = mean over predictions of KL(p_then(· | x) ‖ p_now(· | x))

    A prediction is a token, a pixel or an output, so the unit is nats a token for a language model.
    It needs no labels, keeps no copy of the model, and runs the model in evaluation mode. A softmax
    over up to 1,024 outcomes is kept whole. Of a wider one, the leading outcomes are kept with a
    sample of the rest, in half a kilobyte a token whatever the vocabulary.

    Args:
        model: Any module.
        batches: Inputs on which it should stay as it is, as for `Penalty.consolidate`. They are
            copied. With `None` it is empty until `load_state_dict`.
        likelihood: What the outputs mean. By default, `Categorical()`.
        forward: As for `Penalty.consolidate`.
        group: A process group. Each process passes its own shard, all measure together and get the
            mean over the whole, and each has a state of its own. A sharded model brings its
            group: all its processes make every call, and `state_dict` holds all their shards.
        whole_batches: Never cut a batch, for its examples depend on each other.

    Example:
        >>> model = torch.nn.Linear(4, 3)
        >>> drift = limpet.Drift(model, [torch.randn(8, 4)])
        >>> _ = torch.nn.init.normal_(model.weight)
        >>> drift() > 0
        True

    Reference: Li and Hoiem, "Learning without forgetting", 2016, for distilling on such outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Batch] | None,
        *,
        likelihood: Likelihood | None = None,
        forward: Forward | None = None,
        group: Any = None,
        whole_batches: bool = False,
    ) -> None:
        require_module(model)
        check_data_arguments(batches, likelihood, forward)
        check_choice("whole_batches", whole_batches, [False, True])
        if isinstance(likelihood, Loss):
            raise UnsupportedError(
                "Drift is a divergence between predictions, and Loss() gives only losses. Return "
                "the predictions from `forward=`, and name their likelihood."
            )
        self._model = model
        self._likelihood = likelihood or Categorical()
        self._runner = Runner(unwrap(model), forward)
        self._group = group
        self._rank = self._processes.rank if group is not None else 0
        self._pieces: list[Piece] = []
        self._next = (0, 0)
        self._spread: float | None = None  # outputs for each entry of the inputs: the vocabulary
        if batches is not None:
            with self._processes.all_or_none(), self._running():
                self._pieces = list(self._remember(batches, whole_batches))
                if not any(self._processes.gather(bool(self._pieces))):
                    raise BadValueError(
                        "There is nothing to remember: `batches` gave no examples, or every target "
                        "is ignored or masked. A generator may have been used up."
                    )

    @property
    def model(self) -> nn.Module:
        """The model that is watched."""
        return self._model

    @property
    def _processes(self) -> Processes:
        return processes_of(self._model, self._group)  # which may have been sharded since

    @property
    def batches(self) -> list[Batch]:
        """Its own copies of the batches, on the CPU. Large ones have been cut."""
        return [piece.content for piece in self._pieces]

    @property
    def state_bytes(self) -> int:
        """The size of the stored batches and predictions."""
        kept = tensors([[piece.content, piece.memory.values] for piece in self._pieces])
        return sum(tensor.numel() * tensor.itemsize for tensor in kept)

    def __call__(self) -> float:
        """The drift, in nats a prediction. Nothing changes: no mode, gradient or random stream."""
        return self._over(self._pieces)

    def loss(self, examples: int = 1) -> Tensor:
        """The drift on this process's next few examples, with a gradient: distillation.

        Examples are taken in turn, round and round. Never train on those that a `Budget` measures.
        On a sharded model it is the mean over every process's next few, and so is the gradient.
        """
        chosen = self._next_pieces(check_count("examples", examples))
        processes = self._processes if is_sharded(self._model) else Processes()
        idle = together.padding(chosen, processes)
        if not chosen + idle:
            raise _empty()
        totals, sums = [], Sums()
        with self._running(graph=torch.is_grad_enabled(), in_step=True):
            for place, piece in enumerate(chosen + idle):
                total, more = piece.memory.compare(self._likelihood, self._predict(piece.batch))
                totals.append(total if place < len(chosen) else 0 * total)
                sums += more if place < len(chosen) else Sums()
        sums = sum(processes.gather(sums), Sums())
        # FSDP divides the sum of the processes' gradients by their number.
        mean = torch.stack(totals).sum() * (processes.size / (sums.predictions or 1))
        return mean + (sums.mean - mean.detach())

    def state_dict(self) -> dict[str, Any]:
        """A copy of the batches and predictions: tensors and one string."""
        processes = self._processes if is_sharded(self._model) else Processes()
        processes.require_all("drift.state_dict")
        header, values = together.joined(pieces.encode(self._pieces), self._next, processes)
        return headers.header("Drift", header) | values

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Measure from the moment that a `state_dict` remembers, and on its batches."""
        with headers.reading("Drift", state) as header, torch.inference_mode(False):
            own, position = together.own_share(header, state, self._processes)
            place, start = map(int, position)
            self._pieces = pieces.decode(*own, self._pieces)
            self._next = place, start

    def _next_pieces(self, examples: int) -> list[Piece]:
        wanted, chosen = min(examples, sum(piece.examples for piece in self._pieces)), []
        while wanted > 0:
            place, start = self._next
            chosen.append(piece := self._pieces[place].take(start, wanted))
            wanted, start = wanted - piece.examples, start + piece.examples
            ended = start >= self._pieces[place].examples
            self._next = ((place + 1) % len(self._pieces), 0) if ended else (place, start)
        return chosen

    def _over(self, chosen: Sequence[Piece]) -> float:
        sums = Sums()
        progress = Progress(self._processes.rank == 0, "measuring drift")
        with self._processes.all_or_none(), self._running(), closing(progress):
            for number, piece in enumerate(chosen, start=1):
                progress.start_batch(number, len(chosen))
                sums += piece.memory.compare(self._likelihood, self._predict(piece.batch))[1]
                progress.advance(piece.examples)
            sums = sum(self._processes.gather(sums), Sums())
        if not sums.predictions:
            raise _empty()
        return sums.mean

    def _remember(self, batches: Iterable[Batch], whole_batches: bool) -> Iterator[Piece]:
        cutting = Cutting(self._runner, whole_batches=whole_batches)
        draws = torch.Generator().manual_seed(self._rank)
        total = None
        with suppress(TypeError):  # a DataLoader over a stream has no length after all
            total = len(batches) if isinstance(batches, Sized) else None
        with closing(Progress(self._processes.rank == 0, "remembering")) as progress:
            for number, given in enumerate(batches, start=1):
                progress.start_batch(number, total)
                for batch in unpacked(given, pad=self._runner.forward is None):
                    for part in () if is_empty(batch) else self._parts(batch, cutting):
                        memory, distribution = remember(
                            self._predict(part), self._likelihood, draws
                        )
                        if predictions := distribution.predictions:
                            yield Piece(part, memory, predictions)
                        del distribution  # and its logits, before the next are made
                        progress.advance(count_examples(part))

    def _parts(self, batch: Batch, cutting: Cutting) -> list[Batch]:
        """A copy of the batch, cut where its outputs would be large."""
        batch = to_device(batch, _CPU, copy=True, widened=False)
        with torch.enable_grad():  # the model may take gradients itself
            batch = cutting.prepare(batch, widened=False)
        self._runner.forget()
        if isinstance(batch, Whole):
            return [batch]
        examples = count_examples(batch)
        each = max(tensor.shape[1:].numel() for tensor in tensors(batch))
        if self._spread is None:
            self._spread = self._predict(take(batch, slice(1))).outputs.numel() / max(each, 1)
        size = max(1, int(_OUTPUTS_AT_ONCE / max(self._spread * each, 1)))
        return [take(batch, slice(start, start + size)) for start in range(0, examples, size)]

    def _predict(self, batch: Batch) -> Prediction:
        # A model that is random even in evaluation mode gets the same noise then and now.
        torch.default_generator.manual_seed(0)
        if (device := next(self._model.parameters()).device).type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        unknown = self._runner.sources is None
        graph = torch.is_grad_enabled()
        with torch.set_grad_enabled(graph or unknown or self._runner.habits.differentiates):
            prediction = self._runner.predict(batch, widened=False)
        return prediction if graph else prediction.detached()

    @contextmanager
    def _running(self, *, graph: bool = False, in_step: bool = False) -> Iterator[None]:
        """Processes that run `in_step` can leave a sharded model's weights to FSDP."""
        with ExitStack() as stack:
            if not in_step:
                stack.enter_context(whole_weights(self._model))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(graph))
            stack.enter_context(evaluating(self._model))
            if graph and any(isinstance(module, nn.RNNBase) for module in self._model.modules()):
                # cuDNN's recurrent layers have no backward pass in evaluation mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield


def _empty() -> BadValueError:
    return BadValueError("This Drift holds no examples. Give it batches, or load a state.")
