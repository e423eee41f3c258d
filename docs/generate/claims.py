"""What the records say of the papers' claims, by fixed rules."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from limpet.lab.sweeps.results import MethodResult, Results, Runs

SUPPORTS, CONTRADICTS, UNDECIDED = "supports", "contradicts", "too little to tell"
NO_DIFFERENCE, NOT_RUN = "no difference", "not run"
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
PUBLISHED_BEST = {
    "Split MNIST": dict(
        zip(("ewc-exact", "ewc-exact-500", *SHORTCUTS), (1e5, 1e6, 1e9, 1e9, 1e11), strict=True)
    ),
    "Split CIFAR-10": dict(
        zip(("ewc-exact", "ewc-exact-500", *SHORTCUTS), (1e5, 1e5, 1e9, 1e9, 1e12), strict=True)
    ),
}
SHARED_STRENGTH = {"Split MNIST": 1e4, "Split CIFAR-10": 1e5}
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


class NotRunError(Exception):
    """The records that a verdict needs are missing."""


def runs_of(rows: Rows, name: str, strength: float | None = None) -> Runs:
    """At this strength, or else at the best."""
    if name not in rows:
        raise NotRunError
    row = rows[name]
    return row.final if strength in (None, row.strength) else row.tuning.get(strength, Runs([]))


def gap(rows: Rows, first: str, second: str, strengths: Mapping[str, float] | None = None) -> Gap:
    ours, theirs = (runs_of(rows, name, (strengths or {}).get(name)) for name in (first, second))
    if (paired := ours.minus(theirs)) is None:
        raise NotRunError
    return Gap(f"{first} − {second}", paired.mean, paired.half_width, paired.seeds)


def _listed(facts: Iterable[object]) -> str:
    return "<br>".join(map(str, facts))


def _exact_leads(rows: Rows, benchmark: str, strengths: Mapping[str, float]) -> tuple[str, str]:
    gaps = [gap(rows, "ewc-exact", form, strengths) for form in SHORTCUTS if form in rows]
    if not gaps:
        raise NotRunError
    return _weakest(gaps, benchmark)


def _weakest(gaps: list[Gap], benchmark: str) -> tuple[str, str]:
    verdicts = {each.verdict(MARGINS[benchmark]) for each in gaps}
    return min(verdicts, key=(CONTRADICTS, UNDECIDED, NO_DIFFERENCE, SUPPORTS).index), _listed(gaps)


def _leads_at_one_strength(rows: Rows, benchmark: str) -> tuple[str, str]:
    strength = SHARED_STRENGTH[benchmark]
    verdict, evidence = _exact_leads(rows, benchmark, dict.fromkeys(rows, strength))
    return verdict, _listed([f"at {strength:.0e}", evidence])


def _leads_at_the_best(rows: Rows, benchmark: str) -> tuple[str, str]:
    return _exact_leads(rows, benchmark, PUBLISHED_BEST[benchmark])


def _strength_moves(rows: Rows, benchmark: str) -> tuple[str, str]:
    best = {name: row.strength for name, row in rows.items() if row.tuning and not row.missing}
    if len(best) < 2:
        raise NotRunError
    low, high = min(best, key=best.get), max(best, key=best.get)
    verdict = SUPPORTS if best[high] >= MANY_ORDERS * best[low] else UNDECIDED
    return verdict, f"from {best[low]:.0e} ({low}) to {best[high]:.0e} ({high})"


def _few_exact_win(rows: Rows, benchmark: str) -> tuple[str, str]:
    strengths = PUBLISHED_BEST[benchmark]
    return _weakest([gap(rows, "ewc-exact-500", form, strengths) for form in SHORTCUTS], benchmark)


def _beats_ewc(rows: Rows, benchmark: str) -> tuple[str, str]:
    ewc = "ewc-online" if "ewc-online" in rows else "ewc-exact"  # with two tasks they are the same
    forms = ["hf-momentum", *rows.keys() & {"hf-eigenvector"}]
    gaps = [gap(rows, name, ewc) for name in forms]
    return gaps[0].verdict(MARGINS[benchmark.partition(",")[0]]), _listed(gaps)


def _nears_kronecker(rows: Rows, benchmark: str) -> tuple[str, str]:
    pair = "hf-momentum", "kronecker-merged" if "kronecker-merged" in rows else "kronecker"
    behind = gap(rows, *pair)
    small, large = (rows[name].final.estimate("state_bytes").mean for name in pair)
    return behind.verdict_above(-NEAR), _listed([behind, f"1/{large / small:.1f} of the bytes"])


_FISHER = {"Split MNIST": ["split-mnist-curve"], "Split CIFAR-10": ["split-cifar10-full"]}
_HESSIAN_FREE = {
    "Permuted": ["permuted-second"],
    "Disjoint": ["disjoint-second"],
    "Single-head": ["single-head-second"],
    "Permuted, first reading": ["permuted-mnist", "permuted-kronecker"],
    "Disjoint, first reading": ["disjoint-mnist"],
    "Single-head, first reading": ["single-head-mnist"],
}
_CLAIMS: dict[str, tuple[Callable[..., tuple[str, str]], dict[str, list[str]]]] = {
    "At one strength, the exact Fisher beats the shortcuts": (_leads_at_one_strength, _FISHER),
    "It also does at each form's published best strength": (_leads_at_the_best, _FISHER),
    "The best strength moves by orders of magnitude between the forms": (
        _strength_moves,
        _FISHER,
    ),
    "Exact on 500 examples beats the other shortcuts": (_few_exact_win, _FISHER),
    "Hessian-free beats EWC": (_beats_ewc, _HESSIAN_FREE),
    "Hessian-free comes near Kronecker in far less memory": (_nears_kronecker, _HESSIAN_FREE),
}


def findings(sweeps: Sweeps) -> Iterator[Finding]:
    for claim, (judge, benchmarks) in _CLAIMS.items():
        for benchmark, names in benchmarks.items():
            rows = {
                row.name: row for name in names if name in sweeps for row in sweeps[name].methods
            }
            try:
                yield Finding(claim, benchmark, *judge(rows, benchmark))
            except NotRunError:
                yield Finding(claim, benchmark, NOT_RUN, "")
