"""Choosing, for each parameter of one graph, between the fast rules and the general path."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial

from torch import Tensor

from limpet.gradients.graph import Graph, Node
from limpet.gradients.layouts import Layout, Regular, Routed
from limpet.gradients.ownership import Ownership
from limpet.gradients.probe import Probe
from limpet.gradients.routes import NoRule, Use, find_uses
from limpet.gradients.rules import sites_at
from limpet.gradients.rules.base import Site


@dataclass
class Plan:
    """How each parameter that one graph uses gets its per-example gradients."""

    graph: Graph
    uses: dict[str, list[Use]] = field(default_factory=dict)
    layouts: dict[Site, Layout] = field(default_factory=dict)
    general: dict[str, str] = field(default_factory=dict)
    """The reason, for each parameter that no fast rule covers."""

    def is_routed(self, name: str) -> bool:
        return any(isinstance(self.layouts[use.site], Routed) for use in self.uses[name])

    def treatment(self, name: str) -> str:
        if name in self.general:
            return f"general path, one example at a time: {self.general[name]}"
        uses = self.uses[name]
        rules = " and ".join(sorted({use.site.name for use in uses}))
        times = "its only use" if len(uses) == 1 else "all its uses, summed before squaring"
        routed = ": the data routes its rows, each traced to one example"
        return f"fast rule ({rules}), verified for {times}{routed * self.is_routed(name)}"


class Planner:
    """Each graph's layouts are proved or probed on that graph. Only failures carry over.

    The first graph with a new route or a new kind of operation is also verified: the formulas are
    compared with autograd, and the proofs with a probe.
    """

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._parameters = parameters
        self._shared: set[Hashable] = set()
        """Uses that have failed a probe, and are not probed again."""
        self._totals_agree: dict[Hashable, bool] = {}
        self._verified: set[Hashable] = set()
        self._kinds: set[type] = set()
        self._proofs_hold = True

    def plan(self, graph: Graph, outputs: Tensor) -> Plan:
        sites = _Sites(graph, outputs, self._shared, proofs=self._proofs_hold)
        plan = self._routes(graph, sites)
        keys = {n: (n, frozenset(use.signature for use in uses)) for n, uses in plan.uses.items()}
        unchecked = {n: self._parameters[n] for n in keys if keys[n] not in self._totals_agree}
        if unchecked:
            verdicts = sites.probe.totals_agree(unchecked, plan.uses)
            self._totals_agree |= {keys[name]: agrees for name, agrees in verdicts.items()}
        if len(outputs) > 1 and self._proofs_hold:
            is_new = not self._kinds >= graph.kinds
            names = [name for name, key in keys.items() if is_new or key not in self._verified]
            self._kinds |= graph.kinds
            self._verified.update(keys.values())
            # A hook on a gradient can do anything, and does not show in the graph.
            if not sites.proofs_agree([use.site for name in names for use in plan.uses[name]]):
                self._proofs_hold = False
                return self.plan(graph, outputs)
        for name, key in keys.items():
            if not self._totals_agree[key]:
                del plan.uses[name]
                plan.general[name] = "the fast rule did not reproduce autograd's gradient"
        return plan

    def unverified(self, graph: Graph, outputs: Tensor) -> Plan:
        """Of one example's graph, unchecked: enough to tell how much memory an example takes."""
        return self._routes(graph, _Sites(graph, outputs, set(), proofs=False))

    def _routes(self, graph: Graph, sites: "_Sites") -> Plan:
        plan = Plan(graph, layouts=sites.layouts)
        names = [name for name, parameter in self._parameters.items() if parameter in graph.leaves]
        left = names
        # If a site fails its probe, the sites above it are tried for its parameters.
        while left:
            for name in left:
                try:
                    plan.uses[name] = sites.uses(name, self._parameters[name])
                except NoRule as reason:
                    plan.uses.pop(name, None)
                    plan.general[name] = str(reason)
            left = sites.verify({name: plan.uses[name] for name in left if name in plan.uses})
        plan.uses = {name: plan.uses[name] for name in names if plan.uses.get(name)}
        return plan


class _Sites:
    """The sites of one graph, and what is known of their layouts."""

    def __init__(
        self, graph: Graph, outputs: Tensor, shared: set[Hashable], *, proofs: bool
    ) -> None:
        self._graph = graph
        self._outputs = outputs
        self._shared = shared
        self._ownership = Ownership(graph, outputs) if proofs and len(outputs) > 1 else None
        self._sites: dict[tuple[Node, int], list[Site] | None] = {}
        self._proved: set[Site] = set()
        self._refuted: set[Site] = set()
        self.layouts: dict[Site, Layout] = {}

    @cached_property
    def probe(self) -> Probe:
        return Probe(self._graph, self._outputs)

    def uses(self, name: str, parameter: Tensor) -> list[Use]:
        """Proved sites come first: a shared table that is proved at its addition needs no probe."""
        find = partial(find_uses, self._graph, parameter, self._at)
        try:
            return find(lambda use: use.site in self.layouts, through_products=False)
        except NoRule:
            return find(partial(self._may_split, name))

    def _may_split(self, name: str, use: Use) -> bool:
        if use.site in self.layouts:
            return True
        cannot_split = use.site in self._refuted or use.site.row_count == 1
        return not cannot_split and (name, use.signature) not in self._shared

    def _at(self, node: Node, slot: int) -> list[Site] | None:
        if (node, slot) not in self._sites:
            found = sites_at(node, slot)
            # An expert that is given no token has no gradient.
            sites = None if found is None else [s for s in found if 0 not in s.output_shape]
            self._sites[node, slot] = sites
            for site in sites or ():
                self._prove(site)
        return self._sites[node, slot]

    def _prove(self, site: Site) -> None:
        if len(self._outputs) == 1:
            self.layouts[site] = Regular(1, 1, site.row_count)
        elif self._ownership is not None and self._ownership.knows(site):
            if (layout := self._ownership.layout(site)) is None:
                self._refuted.add(site)
            else:
                self.layouts[site] = layout
                self._proved.add(site)

    def verify(self, routes: dict[str, list[Use]]) -> list[str]:
        """Probe the sites whose layout is unknown, and name the parameters of those that fail."""
        unknown = [(n, u) for n, uses in routes.items() for u in uses if u.site not in self.layouts]
        if not unknown:
            return []
        for site, layout in self.probe.layouts({use.site: None for _, use in unknown}).items():
            if layout is None:
                self._refuted.add(site)
            else:
                self.layouts[site] = layout
        failed = [(name, use) for name, use in unknown if use.site in self._refuted]
        self._shared.update((name, use.signature) for name, use in failed)
        return list(dict.fromkeys(name for name, _ in failed))

    def proofs_agree(self, sites: list[Site]) -> bool:
        claims = {site: self.layouts[site] for site in sites if site in self._proved}
        found = self.probe.layouts(claims) if claims else {}
        return all(found[site] is claim for site, claim in claims.items())
