"""Ten years on an injected clock, as clients judge them."""

import ssl
from datetime import UTC, datetime

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store, VerificationError

from baton_agent.cli import cluster as commands
from baton_agent.errors import BatonError
from baton_agent.mesh import certificates, rollover, upkeep
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.roster import Role
from tests.agent.mesh.cluster import Clock, ask, in_cluster, until
from tests.agent.mesh.test_https import expiry_seen_by_client
from tests.agent.mesh.test_succession import agree, promote

YEAR_S = rollover.YEAR_S


@pytest.fixture(autouse=True)
def quick_upkeep(monkeypatch):
    monkeypatch.setattr(upkeep, "EVERY_S", 0.2)


def verify(mesh, authority_pem, now_s, host="localhost"):
    """What the node's server shows, by the rules of the web at that time."""
    leaf, *chain = x509.load_pem_x509_certificates((mesh._board.folder / "api.pem").read_bytes())
    trusted = Store(x509.load_pem_x509_certificates(authority_pem.encode()))
    policy = PolicyBuilder().store(trusted).time(datetime.fromtimestamp(now_s, UTC))
    policy.build_server_verifier(x509.DNSName(host)).verify(leaf, chain)


async def renewed(mesh, coordinator, clock):
    def is_fresh():
        expiry_s = certificates.expiry_s(mesh._board.state.grant.api_certificate)
        return expiry_s > clock() + YEAR_S / 2 and mesh.authority_pem == coordinator.authority_pem

    await until(is_fresh)


@in_cluster
async def test_ten_years_pass_with_no_act_of_the_operator_or_of_a_client(cluster):
    clock = Clock()
    a = await cluster.start("a", clock)
    b, c = [await cluster.add(a, name, clock=clock) for name in "bc"]
    x = await cluster.add(a, "x", Role.COMPUTE, clock=clock)
    contexts, exports = [node.https_context() for node in (a, b, c)], [a.authority_pem]
    await agree(a, b, c, x)
    await cluster.stop(c)
    await cluster.stop(x)
    for year in range(1, 11):
        clock.ahead_s = year * YEAR_S - 60
        if year == 5:
            await cluster.stop(a)
            promote(b, a)
            a, b = b, await cluster.start("a", clock)
            contexts = [contexts[1], b.https_context()]
        for node in (a, b):
            await renewed(node, a, clock)
        exports += [a.authority_pem] * (a.authority_pem not in exports)
        for node in (a, b):
            for exported in exports:
                verify(node, exported, clock())
    assert len(exports) >= 3
    for exported in exports:
        assert await expiry_seen_by_client(contexts[0], exported, "localhost") > clock()

    # These two were off all along, and come back at other addresses.
    with pytest.raises(VerificationError, match="not valid at validation time"):
        verify(c, exports[0], clock())
    c = await cluster.start("c", clock, listen=Address("127.0.0.2", 0))
    x = await cluster.start("x", clock, listen=Address("127.0.0.3", 0))
    context = c.https_context()
    await renewed(c, a, clock)
    await until(lambda: [a.roster.named(name).endpoints[0].host for name in "cx"] == ["127.0.0.2", "127.0.0.3"])
    await agree(a, b, c, x)
    verify(c, exports[0], clock())
    assert await expiry_seen_by_client(context, exports[0], "127.0.0.2") > clock()
    assert await ask(c, x) == b"hello"
    with pytest.raises(VerificationError):
        verify(c, exports[0], clock() + 4 * YEAR_S)


@in_cluster
async def test_what_baton_authority_prints_serves_a_client_after_the_whole_cluster_was_off_for_nine_years(
    cluster, monkeypatch, capsys
):
    def printed(name):
        monkeypatch.setenv("BATON_STATE", str(cluster.root / name))
        commands.authority()
        return capsys.readouterr().out

    a = await cluster.start("a/mesh", name="a")
    await cluster.stop(await cluster.add(a, "x/mesh", Role.COMPUTE, name="x"))
    await cluster.stop(a)
    before = printed("a")
    for name, words in (("x", "serves no API"), ("nobody", "No node has run")):
        with pytest.raises(BatonError, match=words):
            printed(name)
    a = await cluster.start("a/mesh", clock := Clock(9 * YEAR_S), name="a")
    a.https_context()
    after = printed("a")
    assert after != before
    for exported in (before, after):
        verify(a, exported, clock())


@in_cluster
async def test_the_authority_that_a_revoked_member_knew_is_replaced_and_no_client_is_cut_off(cluster):
    clock = Clock()
    a, b = await cluster.pair()
    c = await cluster.add(a, "c")
    await cluster.add(a, "x", Role.COMPUTE)
    contexts, before = [node.https_context() for node in (b, c)], a.authority_pem
    known = a.heritage.authority.api.seed
    a.revoke("x")
    assert a.heritage.authority.api.seed == known
    a.revoke("c")
    await until(lambda: a.authority_pem != before)
    await renewed(b, a, clock)
    for exported in (before, a.authority_pem):
        assert await expiry_seen_by_client(contexts[0], exported, "localhost")
    with pytest.raises(ssl.SSLCertVerificationError):
        await expiry_seen_by_client(contexts[1], a.authority_pem, "localhost")


@in_cluster
async def test_a_clock_that_leaps_a_century_and_is_put_right_cuts_no_client_off(cluster):
    a = await cluster.start("a", clock := Clock())
    context, exported = a.https_context(), a.authority_pem
    clock.ahead_s = 100 * YEAR_S
    await until(lambda: a.authority_pem != exported)
    clock.ahead_s = 0
    assert await expiry_seen_by_client(context, exported, "localhost")


@in_cluster
async def test_nodes_that_have_all_moved_find_each_other_by_one_named_address(cluster):
    for node in await cluster.pair():
        await cluster.stop(node)
    a = await cluster.start("a", listen=Address("127.0.0.2", 0))
    b = await cluster.start("b", listen=Address("127.0.0.3", 0), relays=a.node.endpoints)
    await until(lambda: [node.endpoints[0].host for node in b.roster.nodes] == ["127.0.0.2", "127.0.0.3"])
    await agree(a, b)
