"""Random histories of promotions, partitions, restores, replays, joins and revocations."""

from random import Random

import pytest

from baton_agent.mesh.notices import News
from baton_agent.mesh.roster import Role
from tests.agent.mesh.world import World, names, revoked

SEEDS = range(20)


class History(World):
    """Nodes hear of each other only in the few that meet, so every step is taken in some partition."""

    def __init__(self, seed):
        self.unused = iter("0123456789efghijklmnopqrstuvw")
        self.outlaws = set()
        """Revoked members that go on, and the nodes that they have let in since."""
        self.forged = set()
        """The revocations that those have signed or asked for."""
        super().__init__(Random(seed), "bcd", "xy")
        self.past = list(self.nodes.items())

    def step(self):
        random = self.random
        heirs = [name for name, state in self.nodes.items() if state.heritage]
        match random.choice(["promote", "order", "order", "order", "meet", "meet", "restore", "replay"]):
            case "promote" if heirs:
                self.promote(random.choice(heirs), random.randint(1, 3))
            case "order" if self.coordinators():
                coordinator = random.choice(self.coordinators())
                members = (node.name for node in self[coordinator].roster.nodes if node.role is Role.MEMBER)
                asker = random.choice(sorted(self.nodes.keys() & members))
                self._order(coordinator, asker)
            case "meet":
                self.meet(*random.sample(sorted(self.nodes), min(len(self.nodes), random.randint(2, 3))))
            case "restore":
                name, backup = random.choice(self.past)
                if name in self.nodes:
                    self.nodes[name] = backup
            case "replay":
                # Any roster that there ever was, with any deeds, in any order.
                (_, one), (_, other) = random.choices(self.past, k=2)
                deeds = random.sample(other.deeds, random.randint(0, len(other.deeds)))
                self.show(random.choice(sorted(self.nodes)), News(signed=one.grant.roster, deeds=tuple(deeds)))
        self._remember()

    def _remember(self):
        seen = {id(state) for _, state in self.past}
        self.past += [(name, state) for name, state in self.nodes.items() if id(state) not in seen]

    def meet(self, *names):
        """An outlaw does not stop when it is told to."""
        before = {name: self[name] for name in self.outlaws if name in self.nodes}
        super().meet(*names)
        self.nodes |= {name: state for name, state in before.items() if name not in self.nodes}

    def heal(self, *names):
        """They all meet. If their coordinator is not among them, the operator replaces it, and this says so."""
        self.meet(*names)
        left = [name for name in names if name in self.nodes]
        heirs = [name for name in left if self[name].heritage]
        if is_replaced := heirs and not {*self.coordinators()} & {*left}:
            self.promote(heirs[0], len(left))
            self.meet(*left)
        return bool(is_replaced)

    def may_revoke(self, coordinator, node):
        raise NotImplementedError

    def _order(self, coordinator, asker):
        is_forged = bool({coordinator, asker} & self.outlaws)
        others = [node for node in self[coordinator].roster.nodes if node.name not in (coordinator, asker)]
        targets = sorted(node.name for node in others if is_forged or self.may_revoke(coordinator, node))
        if targets and self.random.random() < 0.4:
            self.revoke(coordinator, target := self.random.choice(targets), asker)
            if is_forged:
                self.forged.add(self[coordinator].roster.revoked[-1].digest)
            else:
                self.nodes.pop(target, None)
        else:
            self.join(coordinator, name := next(self.unused), self.random.choice([*Role, Role.MEMBER]), asker)
            if is_forged:
                self.outlaws.add(name)


class Honest(History):
    def may_revoke(self, coordinator, node):
        """As the manual asks: not while the node has done what its revoker has yet to hear of."""
        done = {deed.digest for _, state in self.past for deed in state.deeds if node.id in deed.authors}
        return done <= {deed.digest for deed in self[coordinator].deeds}


class Betrayed(History):
    def plot(self):
        """An outlaw takes the role, gives itself an order, and shows the result to somebody."""
        heirs = (name for name in self.outlaws if name in self.nodes and self[name].node.role is Role.MEMBER)
        if plotters := sorted(heirs):
            name = self.random.choice(plotters)
            if not self[name].authority:
                self.promote(name, self.random.randint(1, 9))
            self._order(name, name)
            self.show(self.random.choice(sorted(self.nodes)), self[name].news)
            self._remember()

    def may_revoke(self, coordinator, node):
        return node.role is not Role.MEMBER


@pytest.mark.parametrize("seed", SEEDS)
def test_honest_nodes_end_with_one_coordinator_and_every_join_and_revocation_that_any_of_them_knew(seed):
    world = Honest(seed)
    for _ in range(20):
        world.step()
    rosters = [state.roster for state in world.nodes.values()]
    out = set().union(*map(revoked, rosters))
    belong = "".join(sorted(set().union(*map(names, rosters)) - out))
    highest = max(roster.reign for roster in rosters)
    is_there = any(state.key.id == highest[-1] for state in world.nodes.values())

    was_replaced = world.heal(*world.nodes)
    (winner,) = (world[name] for name in world.coordinators())
    assert all((state.news, state.roster) == (winner.news, winner.roster) for state in world.nodes.values())
    assert names(winner.roster) == belong and revoked(winner.roster) >= out
    if is_there and highest[-1] in {node.id for node in winner.roster.nodes}:
        assert (winner.roster.reign, was_replaced) == (highest, False)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_that_a_revoked_member_does_stands_at_a_node_that_knows_of_the_revocation(seed):
    world = Betrayed(seed)
    random = world.random
    for name in random.sample("bcd", random.randint(0, 3)):  # so that several have been the coordinator
        world.promote(name)
        world.meet(name, *random.sample("abcdxy", 3))
        world.past += world.nodes.items()
    revoker = random.choice(world.coordinators())
    traitor = random.choice([name for name in "abcd" if name != revoker])
    world.revoke(revoker, traitor)
    world.outlaws.add(traitor)

    def informed():
        honest = {name: state for name, state in world.nodes.items() if name not in world.outlaws}
        return {name for name, state in honest.items() if revocation in state.deeds}

    def check():
        for roster in (world[name].roster for name in informed()):
            assert not world.outlaws & {*names(roster)}
            assert not world.forged & {each.digest for each in roster.revoked}

    revocation = world[revoker].roster.revoked[-1]
    for _ in range(28):
        knew, backups = {name: world[name] for name in informed()}, [state for _, state in world.past]
        random.choice([world.step, world.step, world.step, world.plot])()
        check()
        for name in knew.keys() - informed():
            is_restored = any(world.nodes.get(name) is each for each in backups)
            assert is_restored or (knew[name].node.role is not Role.MEMBER and name not in world.nodes)

    knew = informed()
    world.meet(*sorted(world.nodes.keys() - world.outlaws))
    for _, state in world.past:
        world.show(random.choice(sorted(knew or "a")), state.news)
    assert {name for name in knew if name in world.nodes} <= informed()
    world.heal(*sorted(informed()))
    check()
    assert len({world[name].roster for name in informed()}) <= 1
