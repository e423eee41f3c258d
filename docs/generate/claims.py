"""What the records say of the papers' claims, by fixed rules."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from scipy.stats import t as student

from limpet.lab.sweeps.estimates import estimate
from limpet.lab.sweeps.results import MethodResult, Results

SUPPORTS, CONTRADICTS, UNDECIDED = "supports", "contradicts", "too little to tell"
NO_DIFFERENCE = "no difference"
MARGINS = {
    "Split MNIST": 1.0,
    "Split CIFAR-10": 2.0,
    "Permuted": 4.0,
    "Disjoint": 4.0,
    "Single-head": 4.0,
}
"""Points. An interval around zero that stays within these shows that there is no difference."""
NEAR = 4.0
"""Points. The Hessian-free paper calls its own gap of 3.92 on Disjoint MNIST comparable."""
MANY_ORDERS = 1e4
"""Two steps of our grids, since neighbouring strengths can swap places by chance."""

SHORTCUTS = ("ewc-sample", "ewc-empirical", "ewc-batched")
Sweeps = Mapping[str, Results]
Rows = Mapping[str, MethodResult]


@dataclass(frozen=True)
class Gap:
    """One method's test accuracy minus another's, paired by seed."""

    label: str
    mean: float
    reach: float
    """Half the width of the 95% interval; infinite with one seed."""
    seeds: int

    def verdict_above(self, level: float) -> str:
        if abs(self.mean - level) <= self.reach:
            return UNDECIDED
        return SUPPORTS if self.mean > level else CONTRADICTS

    def verdict(self, margin: float) -> str:
        """On the claim that the first method is the better."""
        sign = self.verdict_above(0)
        return (
            NO_DIFFERENCE if sign == UNDECIDED and abs(self.mean) + self.reach <= margin else sign
        )

    def __str__(self) -> str:
        spread = " (one seed)" if self.seeds == 1 else f" ± {self.reach:.2f} ({self.seeds} seeds)"
        return f"{self.label}: {self.mean:+.2f}{spread}"


@dataclass(frozen=True)
class Finding:
    claim: str
    benchmark: str
    verdict: str
    evidence: str


def gap(first: MethodResult, second: MethodResult) -> Gap:
    ours, theirs = (
        {run["settings"]["seed"]: run["final_accuracy"] for run in method.final.finished}
        for method in (first, second)
    )
    paired = estimate([ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()])
    reach = math.inf
    if paired.error is not None:
        reach = paired.error * student.ppf(0.975, paired.seeds - 1)
    return Gap(f"{first.name} − {second.name}", paired.mean, reach, paired.seeds)


def _listed(facts: Iterable[object]) -> str:
    return "<br>".join(map(str, facts))


def _form_matters(rows: Rows, margin: float) -> tuple[str, str]:
    gaps = [gap(rows["ewc-exact"], rows[form]) for form in ("ewc-exact-500", *SHORTCUTS)]
    verdicts = {each.verdict(margin) for each in gaps}
    if verdicts & {SUPPORTS, CONTRADICTS}:
        return SUPPORTS, _listed(gaps)
    return UNDECIDED if UNDECIDED in verdicts else NO_DIFFERENCE, _listed(gaps)


def _strength_moves(rows: Rows, margin: float) -> tuple[str, str]:
    best = {name: row.strength for name, row in rows.items() if row.entry.has_penalty}
    low, high = min(best, key=best.get), max(best, key=best.get)
    verdict = SUPPORTS if best[high] >= MANY_ORDERS * best[low] else UNDECIDED
    return verdict, f"from {best[low]:.0e} ({low}) to {best[high]:.0e} ({high})"


def _few_exact_win(rows: Rows, margin: float) -> tuple[str, str]:
    gaps = [gap(rows["ewc-exact-500"], rows[form]) for form in SHORTCUTS]
    verdicts = {each.verdict(margin) for each in gaps}
    weakest = min(verdicts, key=(CONTRADICTS, UNDECIDED, NO_DIFFERENCE, SUPPORTS).index)
    return weakest, _listed(gaps)


def _beats_ewc(rows: Rows, margin: float) -> tuple[str, str]:
    ewc = rows.get("ewc-online") or rows["ewc-exact"]  # with two tasks they are the same
    gaps = [gap(rows[name], ewc) for name in ("hf-momentum", "hf-eigenvector")]
    return gaps[0].verdict(margin), _listed(gaps)


def _nears_kronecker(rows: Rows, margin: float) -> tuple[str, str]:
    pair = rows["hf-momentum"], rows.get("kronecker-merged", rows["kronecker"])
    small, large = (method.final.estimate("state_bytes").mean for method in pair)
    behind = gap(*pair)
    return behind.verdict_above(-NEAR), _listed([behind, f"1/{large / small:.1f} of the bytes"])


_FISHER = {"Split MNIST": ["split-mnist"], "Split CIFAR-10": ["split-cifar10"]}
_HESSIAN_FREE = {
    "Permuted": ["permuted-mnist", "permuted-kronecker"],
    "Disjoint": ["disjoint-mnist"],
    "Single-head": ["single-head-mnist"],
}
_CLAIMS: dict[str, tuple[Callable[..., tuple[str, str]], dict[str, list[str]]]] = {
    "The way the Fisher is computed changes EWC's accuracy": (_form_matters, _FISHER),
    "The best strength moves by orders of magnitude between the forms": (_strength_moves, _FISHER),
    "Exact on 500 examples beats the other shortcuts": (_few_exact_win, _FISHER),
    "Hessian-free beats EWC": (_beats_ewc, _HESSIAN_FREE),
    "Hessian-free comes near Kronecker in far less memory": (_nears_kronecker, _HESSIAN_FREE),
}


def findings(sweeps: Sweeps) -> Iterator[Finding]:
    for claim, (judge, benchmarks) in _CLAIMS.items():
        for benchmark, names in benchmarks.items():
            if any(name not in sweeps or sweeps[name].missing for name in names):
                yield Finding(claim, benchmark, UNDECIDED, "the sweep is unfinished")
            else:
                rows = {row.name: row for name in names for row in sweeps[name].methods}
                yield Finding(claim, benchmark, *judge(rows, MARGINS[benchmark]))
