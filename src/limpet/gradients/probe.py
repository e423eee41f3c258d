"""Numerical checks that a fast rule holds. Types and shapes alone do not prove it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from limpet.gradients.backward import send_backward
from limpet.gradients.routes import Use
from limpet.gradients.rules.base import Layout, Site
from limpet.support.precision import agreement_tolerance, wide_dtype

# Signed powers of two, because scaling by them adds no rounding error.
_SCALES = [sign * 2.0**power for power in (0, 1, -1, 2, -2, 3, -3, -4) for sign in (1, -1)]


@dataclass(frozen=True)
class Finding:
    layout: Layout | None
    """None if no layout gives each row to one example."""
    settled: bool
    """False if δ was too sparse to rule out other layouts, so it holds for this batch alone."""


class Probe:
    """Sends random vectors backward through one graph."""

    def __init__(self, outputs: Tensor) -> None:
        self._outputs = outputs
        self._generator = torch.Generator().manual_seed(0)
        vector = self._noise(outputs.shape, outputs)
        self._vector = vector / vector[0].numel() ** 0.5

    def _noise(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        noise = torch.rand(shape, generator=self._generator, device="cpu") - 0.5
        return noise.to(like.device, wide_dtype(like))

    def _deltas(self, vector: Tensor, sites: list[Site]) -> list[Tensor]:
        edges = [GradientEdge(site.node, 0) for site in sites]
        deltas = send_backward(self._outputs, vector, edges, rescale=False)
        return [
            vector.new_zeros(site.output_shape) if delta is None else delta
            for site, delta in zip(sites, deltas, strict=True)
        ]

    def find_layouts(self, sites: list[Site]) -> list[Finding]:
        """Which example each row of each site belongs to.

        Scale each example's vector by a number of its own. A row that belongs to one example is
        scaled by exactly that number, and a row that several share is not scaled at all.
        """
        examples, base = len(self._outputs), len(_SCALES)
        numbers = torch.arange(examples, device="cpu")
        rounds = [torch.ones(examples, device="cpu")]
        while (place := base ** (len(rounds) - 1)) < examples:  # one digit of its number a round
            rounds.append(torch.tensor(_SCALES, device="cpu")[numbers // place % base])
        scales = torch.stack(rounds)

        directions: dict[Site, Tensor] = {}
        projections = []
        for scale in scales.to(self._vector):
            vector = self._vector * scale.view(-1, *[1] * (self._vector.ndim - 1))
            for site, delta in zip(sites, self._deltas(vector, sites), strict=True):
                rows = site.rows(delta).reshape(site.row_count, -1)
                if site not in directions:
                    directions[site] = self._noise(rows.shape[1:], rows)
                projections.append((rows @ directions[site]).to(self._vector))
        by_site = torch.cat(projections).cpu().view(len(scales), -1)
        pieces = by_site.split([site.row_count for site in sites], dim=1)
        return [
            _fit_layout(piece, scales, _resolution(site))
            for site, piece in zip(sites, pieces, strict=True)
        ]

    def totals_agree(self, routes: list[tuple[Tensor, list[Use]]]) -> list[bool]:
        """Whether each parameter's rules, summed over the batch, give autograd's own gradient."""
        sites = list(dict.fromkeys(use.site for _, uses in routes for use in uses))
        deltas = dict(zip(sites, self._deltas(self._vector, sites), strict=True))
        parameters = [parameter for parameter, _ in routes]
        gradients = send_backward(self._outputs, self._vector, parameters, rescale=False)
        with torch.no_grad():
            verdicts = [
                _total_agrees(uses, deltas, gradient).to(self._vector.device)
                for (_, uses), gradient in zip(routes, gradients, strict=True)
            ]
        return torch.stack(verdicts).tolist()


def _site_dtype(site: Site) -> torch.dtype:
    return site.node._input_metadata[0].dtype


def _resolution(site: Site) -> float:
    return min(100 * torch.finfo(_site_dtype(site)).eps, 0.05)


def _fit_layout(projections: Tensor, scales: Tensor, resolution: float) -> Finding:
    examples = scales.shape[1]
    positions = projections.shape[1] // examples
    noise = resolution * projections[0].abs().max()
    small = [size for size in range(1, int(positions**0.5) + 1) if positions % size == 0]
    fitting = []
    for outer in sorted({*small, *(positions // size for size in small)}):
        layout = Layout(outer, examples, positions // outer)
        unscaled = layout.by_example(projections.T) / scales.T.unsqueeze(1)
        if ((unscaled - unscaled[..., :1]).abs() <= noise).all():
            fitting.append(layout)
    if not fitting:
        return Finding(None, settled=True)
    reached = (fitting[0].by_example(projections[0]).abs() > noise).any(1).sum()
    return Finding(fitting[0], settled=len(fitting) == 1 and bool(reached > 1))


def _total_agrees(uses: list[Use], deltas: dict[Site, Tensor], expected: Tensor | None) -> Tensor:
    if expected is None:
        return torch.tensor(False)
    # The gradient may cancel to zero, as a key's bias does, so δ gives the scale too.
    scale = expected.abs().max()
    gap = expected.neg()
    for use in uses:
        site, delta = use.site, deltas[use.site]
        scale = scale.maximum(delta.abs().max())
        try:
            prepared = None if site.inputs is None else site.prepare(site.inputs.unsqueeze(0))
            gap += use.pull_back(site.gradients(prepared, site.rows(delta).unsqueeze(0)))[0]
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AttributeError):  # a step that vmap refuses, or an unknown variant
            return torch.tensor(False)
    tolerance = max(agreement_tolerance(_site_dtype(use.site)) for use in uses)
    return gap.abs_().max() <= tolerance * scale
