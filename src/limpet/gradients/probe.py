"""Numerical checks, by random vectors sent backward: of layouts, and of the rules' formulas."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor

from limpet.gradients.backward import Deltas, Reducer, Stream, send_to_parameters
from limpet.gradients.graph import Graph, output_dtype
from limpet.gradients.layouts import NO_EXAMPLE, Layout, Regular, Routed
from limpet.gradients.routes import Use, by_part
from limpet.gradients.rules.base import Site
from limpet.support.precision import agreement_tolerance, wide_dtype

# Signed powers of two, because scaling by them adds no rounding error.
_SCALES = [sign * 2.0**power for power in (0, 1, -1, 2, -2, 3, -3, -4) for sign in (1, -1)]
# A row is read along several directions, so that it cannot vanish from all by chance.
_DIRECTIONS = 4
_COARSEST = 0.05
_NOISE_MARGIN = 8


def noise(shape: tuple[int, ...], like: Tensor, generator: torch.Generator) -> Tensor:
    """Uniform around zero, where `like` is."""
    values = torch.empty(shape, dtype=wide_dtype(like), device=generator.device)
    return values.uniform_(-0.5, 0.5, generator=generator).to(like.device)


class Probe:
    """Backpropagates one random vector through one graph, with each example's part scaled."""

    def __init__(self, graph: Graph, outputs: Tensor) -> None:
        self._graph = graph
        self._outputs = outputs
        self._generator = torch.Generator(outputs.device).manual_seed(0)
        self._vector = noise(outputs.shape, outputs, self._generator)
        self._vector /= max(1, outputs[0].numel()) ** 0.5
        self._directions: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}
        self._unscaled: dict[Site, Tensor] = {}

    @cached_property
    def _scales(self) -> Tensor:
        """(rounds, examples): a round for each digit of an example's number."""
        examples, base = len(self._outputs), len(_SCALES)
        numbers = torch.arange(examples, device="cpu")
        rounds: list[Tensor] = []
        while (place := base ** len(rounds)) < examples:
            rounds.append(torch.tensor(_SCALES, device="cpu")[numbers // place % base])
        return torch.stack(rounds)

    def project(self, site: Site, delta: Tensor) -> Tensor:
        """δ as (rows, directions)."""
        rows = site.rows(delta).reshape(site.row_count, -1)
        key = (rows.shape[1], rows.device, rows.dtype)
        if key not in self._directions:
            self._directions[key] = noise((key[0], _DIRECTIONS), rows, self._generator)
        return (rows @ self._directions[key]).to(self._vector)

    def _send(self, sites: list[Site], scale: Tensor | None) -> dict[Site, Tensor]:
        found: dict[Site, Tensor] = {}
        stream = Stream(self._outputs, [_Projection(self, s, found) for s in sites], rescale=False)
        if scale is None:
            stream.send(self._vector, last=True)
        else:  # in place and back, which is exact: the outputs may be the largest tensor of all
            scale = scale.to(self._vector).view(-1, *[1] * (self._vector.ndim - 1))
            stream.send(self._vector.mul_(scale), last=True)
            self._vector /= scale
        return found

    def _on_cpu(self, sites: list[Site], found: dict[Site, Tensor]) -> Tensor:
        zeros = self._vector.new_zeros
        pieces = [found[s] if s in found else zeros(s.row_count, _DIRECTIONS) for s in sites]
        return torch.cat(pieces).cpu()

    def layouts(self, claims: Mapping[Site, Layout | None]) -> dict[Site, Layout | None]:
        """Which example each row of each site belongs to; the claimed layout, if that fits.

        Scale each example's vector by a number of its own. A row that belongs to one example is
        scaled by exactly that number, and a row that several share is not scaled at all.
        """
        sites, sizes = list(claims), [site.row_count for site in claims]
        self._unscaled |= self._send([s for s in sites if s not in self._unscaled], None)
        plain = self._on_cpu(sites, self._unscaled).split(sizes)
        rounds = [self._on_cpu(sites, self._send(sites, scale)) for scale in self._scales]
        scaled = torch.stack(rounds).split(sizes, dim=1)
        responses = {
            site: _Response(before, after, self._scales)
            for site, before, after in zip(sites, plain, scaled, strict=True)
        }
        found = {site: responses[site].layout(claims[site], _resolution(site)) for site in sites}
        if None in found.values() and (rounding := self._rounding(sites, plain)):
            for site in sites:
                found[site] = found[site] or responses[site].layout(claims[site], rounding)
        return found

    def _rounding(self, sites: list[Site], plain: tuple[Tensor, ...]) -> float:
        """How far a pass differs from itself, as after atomic adds, TensorFloat or underflow."""
        scale = torch.tensor(_SCALES[-2] if self._graph.has_float16 else 1.0, device="cpu")
        again = (self._on_cpu(sites, self._send(sites, scale)) / scale).split(list(map(len, plain)))
        gaps = [(b - a).abs().max() / a.abs().max() for a, b in zip(plain, again, strict=True)]
        return min(_NOISE_MARGIN * float(torch.stack(gaps).nan_to_num(0).max()), _COARSEST)

    def totals_agree(
        self, parameters: Mapping[str, Tensor], uses: Mapping[str, list[Use]]
    ) -> dict[str, bool]:
        """Whether each parameter's rules, summed over the batch, give autograd's own gradient."""
        totals = {name: _Total(uses[name], parameter) for name, parameter in parameters.items()}
        sites = dict.fromkeys(use.site for name in parameters for use in uses[name])
        reducers: list[Reducer] = [*totals.values()]
        if len(self._outputs) > 1:  # so that `layouts` needs one pass less
            reducers += [_Projection(self, site, self._unscaled) for site in sites]
        with Stream(self._outputs, reducers, rescale=False).listening(last=True):
            send_to_parameters(
                self._outputs,
                self._vector,
                parameters,
                lambda name, gradient: totals[name].expect(gradient),
                rescale=False,
            )
        verdicts = torch.stack([total.agrees.to(self._vector.device) for total in totals.values()])
        return dict(zip(totals, verdicts.tolist(), strict=True))


class _Projection:
    def __init__(self, probe: Probe, site: Site, found: dict[Site, Tensor]) -> None:
        self._probe = probe
        self._site = site
        self._found = found
        self.uses = [Use(site, (), site.operand_shape)]

    def add(self, deltas: Deltas) -> None:
        self._found[self._site] = self._probe.project(self._site, deltas[self._site.node])

    def finish(self) -> None:
        pass


def _resolution(site: Site) -> float:
    return min(100 * torch.finfo(output_dtype(site.node)).eps, _COARSEST)


class _Response:
    """One site's rows as (rows, directions), and again for each round of scales."""

    def __init__(self, plain: Tensor, scaled: Tensor, scales: Tensor) -> None:
        self._plain = plain
        self._scaled = scaled
        self._scales = scales

    def layout(self, claim: Layout | None, resolution: float) -> Layout | None:
        limit = resolution * self._plain.abs().max()
        if claim is not None and self._fits(claim.owners, limit):
            return claim
        owners, examples = self._owners(), self._scales.shape[1]
        if not self._fits(owners, limit):
            return None
        # A regular layout avoids a copy, and lets a layer have Kronecker factors.
        positions = len(owners) // examples if len(owners) % examples == 0 else 0
        small = [size for size in range(1, int(positions**0.5) + 1) if positions % size == 0]
        for outer in sorted({*small, *(positions // size for size in small)}):
            regular = Regular(outer, examples, positions // outer)
            if self._fits(regular.owners, limit):
                return regular
        return Routed(owners, examples)

    def _owners(self) -> Tensor:
        """By the nearest scale in each round."""
        largest = self._plain.abs().argmax(1, keepdim=True)
        chosen = self._scaled.gather(2, largest.expand(len(self._scaled), -1, -1))
        ratios = chosen / self._plain.gather(1, largest)
        digits = (ratios / torch.tensor(_SCALES, device="cpu") - 1).abs().nan_to_num(0).argmin(2)
        places = len(_SCALES) ** torch.arange(len(digits), device="cpu")
        owners = (digits * places[:, None]).sum(0)
        return owners.where(self._plain.any(1) & (owners < self._scales.shape[1]), NO_EXAMPLE)

    def _fits(self, owners: Tensor, limit: Tensor) -> bool:
        expected = self._plain * (owners != NO_EXAMPLE)[:, None]
        gaps = self._scaled / self._scales[:, owners, None] - expected
        return bool(gaps.abs_().max() <= limit and (self._plain - expected).abs_().max() <= limit)


class _Total:
    """Compares one parameter's rules with autograd, as soon as both results exist."""

    def __init__(self, uses: list[Use], parameter: Tensor) -> None:
        self.uses = uses
        self._shape = parameter.shape
        self._tolerance = max(agreement_tolerance(output_dtype(use.site.node)) for use in uses)
        self._found: Tensor | None = None
        self._expected: Tensor | None = None
        self._sizes: list[Tensor] = []
        self.agrees = torch.tensor(False)

    def expect(self, gradient: Tensor) -> None:
        self._expected = gradient
        self.finish()

    def add(self, deltas: Deltas) -> None:
        try:
            parts = {part: self._sum(uses, deltas) for part, uses in by_part(self.uses).items()}
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AttributeError):  # a step that vmap refuses, or an unknown variant
            return
        for part, total in parts.items():
            if part is None:
                self._found = total
            elif total is not None:
                self._found = total.new_zeros(self._shape) if self._found is None else self._found
                self._found[part] = total

    def _sum(self, uses: list[Use], deltas: Deltas) -> Tensor | None:
        total = None
        for use in uses:
            site, delta = use.site, deltas.get(use.site.node)
            if delta is not None:
                # The gradient may cancel to zero, as a key's bias does, so δ gives the scale too.
                self._sizes += delta.aminmax()
                prepared = None if site.inputs is None else site.prepare(site.inputs.unsqueeze(0))
                term = use.pull_back(site.gradients(prepared, site.rows(delta).unsqueeze(0)))[0]
                total = term if total is None else total.add_(term.to(total.device))
        return total

    def finish(self) -> None:
        if self._found is not None and self._expected is not None:
            device = self._expected.device
            gaps = _extremes(self._found.to(device).sub_(self._expected))
            sizes = [size.to(gaps) for size in self._sizes]
            size = torch.stack([*sizes, *_extremes(self._expected).to(gaps)]).abs().max()
            self.agrees = gaps.abs().max() <= self._tolerance * size
            self._found = self._expected = None


def _extremes(values: Tensor) -> Tensor:
    return torch.stack([values.amin(), values.amax()])
