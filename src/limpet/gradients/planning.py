"""Choosing, for each parameter, between the fast rules and the general path."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from limpet.gradients.graph import Graph, Node
from limpet.gradients.probe import Probe
from limpet.gradients.routes import NoRule, Use, find_uses
from limpet.gradients.rules import site_at
from limpet.gradients.rules.base import Layout, Site

_MOST_GRAPHS_REMEMBERED = 512

_Layouts = dict[tuple[int, int], set[Layout | None]]
"""What the probes have settled, by a site's place in the graph and its slot."""


@dataclass
class Plan:
    """How each parameter that one graph uses gets its per-example gradients."""

    graph: Graph
    uses: dict[str, list[Use]] = field(default_factory=dict)
    layouts: dict[Site, Layout] = field(default_factory=dict)
    general: dict[str, str] = field(default_factory=dict)
    """The reason, for each parameter that no fast rule covers."""

    def treatment(self, name: str) -> str:
        if name in self.general:
            return f"general path, one example at a time: {self.general[name]}"
        uses = self.uses[name]
        rules = " and ".join(sorted({use.site.name for use in uses}))
        times = "its only use" if len(uses) == 1 else "all its uses, summed before squaring"
        return f"fast rule ({rules}), verified for {times}"


class Planner:
    """Plans graph after graph, and probes only what it has not seen verified before."""

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._parameters = parameters
        self._layouts: dict[Hashable, _Layouts] = {}
        self._totals_agree: dict[Hashable, bool] = {}

    def plan(self, outputs: Tensor, input_shapes: Hashable) -> Plan:
        graph = Graph(outputs)
        graph.refuse_hidden_parameters()
        sites = _Sites(graph, outputs, self._known_layouts(graph, input_shapes, len(outputs)))
        # A site that fails its probe sends its parameters on to sites above it, yet to be probed.
        while True:
            plan = Plan(graph)
            for name, parameter in self._parameters.items():
                if parameter in graph.leaves:
                    try:
                        plan.uses[name] = find_uses(graph, parameter, sites.usable)
                    except NoRule as reason:
                        plan.general[name] = str(reason)
            if sites.verify([use.site for uses in plan.uses.values() for use in uses]):
                break
        plan.layouts = sites.layouts
        self._check_totals(plan, sites)
        return plan

    def _known_layouts(self, graph: Graph, input_shapes: Hashable, examples: int) -> _Layouts:
        structure = graph.structure() if examples > 1 else None
        if structure is None:
            return {}
        if len(self._layouts) >= _MOST_GRAPHS_REMEMBERED:
            self._layouts.clear()
        return self._layouts.setdefault((structure, input_shapes), {})

    def _check_totals(self, plan: Plan, sites: "_Sites") -> None:
        keys = {
            name: (name, frozenset(use.outline for use in uses)) for name, uses in plan.uses.items()
        }
        if unchecked := [name for name, key in keys.items() if key not in self._totals_agree]:
            routes = [(self._parameters[name], plan.uses[name]) for name in unchecked]
            for name, agrees in zip(unchecked, sites.probe.totals_agree(routes), strict=True):
                self._totals_agree[keys[name]] = agrees
        for name, key in keys.items():
            if not self._totals_agree[key]:
                del plan.uses[name]
                plan.general[name] = "the fast rule did not reproduce autograd's gradient"


class _Sites:
    """The sites of one graph, and what is known of their layouts."""

    def __init__(self, graph: Graph, outputs: Tensor, known: _Layouts) -> None:
        self._graph = graph
        self._outputs = outputs
        self._known = known
        self._sites: dict[tuple[Node, int], Site | None] = {}
        self.layouts: dict[Site, Layout] = {}

    @cached_property
    def probe(self) -> Probe:
        return Probe(self._outputs)

    def _place(self, site: Site) -> tuple[int, int]:
        return self._graph.position[site.node], site.slot

    def usable(self, node: Node, slot: int) -> Site | None:
        """The site at this operand, unless its rows are known not to split into examples."""
        if (node, slot) not in self._sites:
            site = site_at(node, slot)
            self._sites[node, slot] = site if site is not None and self._may_split(site) else None
        return self._sites[node, slot]

    def _may_split(self, site: Site) -> bool:
        examples = len(self._outputs)
        if site.row_count % examples or 0 in site.output_shape:
            return False
        if examples == 1:
            self.layouts[site] = Layout(1, 1, site.row_count)
            return True
        found = self._known.get(self._place(site), set())
        if None in found:
            return False
        # At one batch size, a shared table can pass for examples by chance. At two, it cannot.
        patterns = {(layout.outer, layout.inner) for layout in found if layout is not None}
        if len(found) > 1 and len(patterns) == 1:
            outer, inner = patterns.pop()
            if outer * examples * inner == site.row_count:
                self.layouts[site] = Layout(outer, examples, inner)
        return True

    def verify(self, sites: list[Site]) -> bool:
        """Probe the sites whose layout is unknown, and say whether they all have one."""
        unknown = [site for site in dict.fromkeys(sites) if site not in self.layouts]
        if unknown:
            for site, finding in zip(unknown, self.probe.find_layouts(unknown), strict=True):
                if finding.settled:
                    self._known.setdefault(self._place(site), set()).add(finding.layout)
                if finding.layout is None:
                    self._sites[site.node, site.slot] = None
                else:
                    self.layouts[site] = finding.layout
        return all(site in self.layouts for site in unknown)
