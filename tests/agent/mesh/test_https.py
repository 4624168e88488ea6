import asyncio
import socket
import ssl
import time

import pytest

from baton_agent.errors import BatonError
from baton_agent.mesh import certificates
from baton_agent.mesh.roster import Role
from tests.agent.mesh.cluster import Clock, in_cluster, until

DAY_S = 86400


async def expiry_seen_by_client(context, authority_pem, host):
    client = ssl.create_default_context(cadata=authority_pem)
    # The defaults from Python 3.13 on.
    client.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0, ssl=context) as server:
        _, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=client, server_hostname=host)
        writer.close()
        return ssl.cert_time_to_seconds(writer.get_extra_info("peercert")["notAfter"])


@in_cluster
async def test_a_members_certificate_passes_strict_checks_for_its_own_names_only(cluster):
    a = await cluster.start("a", Clock(-3000 * DAY_S))
    b = await cluster.add(a, "b", api_hosts=("llm.example",))
    for host in ("127.0.0.1", "localhost", socket.gethostname(), "llm.example"):
        assert await expiry_seen_by_client(b.https_context(), a.authority_pem, host) > time.time()
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        await expiry_seen_by_client(b.https_context(), a.authority_pem, "other.example")
    with pytest.raises(BatonError, match="only members serve the API"):
        (await cluster.add(a, "c", Role.COMPUTE)).https_context()


@in_cluster
async def test_certificates_renew_themselves_in_a_context_that_is_in_use(cluster):
    clock = Clock()
    a = await cluster.start("a", clock)
    nodes = (a, await cluster.add(a, "b", clock=clock))
    contexts = [node.https_context() for node in nodes]
    clock.ahead_s = 3650 * DAY_S
    for node, context in zip(nodes, contexts, strict=True):
        await until(lambda: certificates.expiry_s(node._board.state.grant.api_certificate) > clock())  # noqa: B023
        assert await expiry_seen_by_client(context, a.authority_pem, "localhost") > clock() + 300 * DAY_S
