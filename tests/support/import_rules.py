"""Two kinds of import-linter contract, which `pyproject.toml` uses. Both count type-only imports."""

import grimp
from importlinter import Contract, ContractCheck, fields, output


class _Rule(Contract):
    def check(self, graph, verbose):
        # The graph that is passed in leaves out the imports under TYPE_CHECKING.
        faults = sorted(self.faults(grimp.build_graph("ditto_trio", cache_dir=None)))
        return ContractCheck(kept=not faults, metadata={"faults": faults})

    def render_broken_contract(self, check):
        for fault in check.metadata["faults"]:
            output.print_error(fault)


class PrivateModules(_Rule):
    """A module whose name starts with `_` is imported only from inside the package that holds it."""

    allowed = fields.ListField(subfield=fields.StringField())

    def faults(self, graph):
        allowed = [tuple(each.split(" -> ")) for each in self.allowed]
        for importer in graph.modules:
            for imported in graph.find_modules_directly_imported_by(importer):
                package, private, _ = imported.partition("._")
                inside = f"{importer}.".startswith(f"{package}.")
                excused = any(importer.startswith(who) and imported == what for who, what in allowed)
                if private and not inside and not excused:
                    yield f"{importer} -> {imported}"


class SmallCircles(_Rule):
    """No more than `most` modules can all reach each other through imports."""

    most = fields.StringField()

    def faults(self, graph):
        left = set(graph.modules)
        while left:
            module = left.pop()
            circle = {module} | (graph.find_upstream_modules(module) & graph.find_downstream_modules(module))
            left -= circle
            if len(circle) > int(self.most):
                yield f"{len(circle)} modules: {', '.join(sorted(circle))}"
