"""Follows each node's table of names, to notice an entry that others have and it lacks."""

from dataclasses import dataclass

from baton_agent.diagnostics.events import NameView, RegisterName

# An entry reaches every node in 5 s, even on a slow and lossy network.
SPREAD_S = 15.0


@dataclass
class Lack:
    """A running node's table went without an entry."""

    node: str
    name: str
    registered_s: float
    registered_on: str
    has_older: bool
    last_s: float
    until_s: float | None = None


@dataclass(frozen=True)
class _Newest:
    version: int
    leads_somewhere: bool
    time_s: float
    node: str


class Tables:
    """It is told things in the order of the timeline. `cluster` keeps apart those that share a collector."""

    def __init__(self) -> None:
        self.lacks: list[Lack] = []
        self.held: dict[str, dict[str, NameView]] = {}  # by node and name, as last known
        self._newest: dict[str, dict[str, _Newest]] = {}  # by cluster and name
        self._open: dict[tuple[str, str], Lack] = {}

    def register(self, cluster: str, node: str, time_s: float, event: RegisterName) -> None:
        self._note(cluster, node, time_s, NameView(event.name, event.version, event.address, event.node))

    def compare(self, cluster: str, node: str, time_s: float, names: tuple[NameView, ...], since_s: float) -> None:
        """With the whole table of a node that has been in the cluster, in this process, from `since_s`."""
        table = self.held[node] = {}
        for view in names:
            self._note(cluster, node, time_s, view)
        for name, newest in self._newest.get(cluster, {}).items():
            held = table.get(name)
            if not newest.leads_somewhere or (held and held.version >= newest.version):
                self._close(node, name, time_s)
            elif time_s >= max(newest.time_s, since_s) + SPREAD_S:
                if (node, name) not in self._open:
                    lack = Lack(node, name, max(newest.time_s, since_s), newest.node, held is not None, time_s)
                    self._open[node, name] = lack
                    self.lacks.append(lack)
                self._open[node, name].last_s = time_s

    def _note(self, cluster: str, node: str, time_s: float, view: NameView) -> None:
        self.held.setdefault(node, {})[view.name] = view
        known = self._newest.setdefault(cluster, {})
        if view.name not in known or view.version > known[view.name].version:
            known[view.name] = _Newest(view.version, view.address is not None, time_s, node)
        if view.version == known[view.name].version:
            self._close(node, view.name, time_s)

    def _close(self, node: str, name: str, time_s: float) -> None:
        if lack := self._open.pop((node, name), None):
            lack.until_s = time_s
