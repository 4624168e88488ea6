import asyncio
import socket
import subprocess
import sys
import threading

from baton_agent.mesh import sounding
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.transport import Transport
from tests.agent.mesh.cluster import in_cluster

# If nothing waited for the dial, it would end at the worst moment: while the interpreter shuts down.
ENDS_DURING_A_DIAL = """
import asyncio, contextlib, socket, sys, time
from baton_agent.mesh import certificates, transport
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key

class Lingerer:
    def __del__(self, sleep=time.sleep):
        sleep(1)

async def main():
    key = Key.generate()
    tls = transport.Pass(certificates.link_authority(key), certificates.for_link(key, "a", key.public, []), key)
    nowhere, there = transport._endpoints([]), transport._endpoints([Address(*sys.silent.getsockname())])
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0):
            await transport._open(transport._configuration(tls, "peer", nowhere, there, 0.5))

sys.lingerer, sys.silent = Lingerer(), socket.socket(type=socket.SOCK_DGRAM)
sys.silent.bind(("127.0.0.1", 0))
asyncio.run(main())
sys.exit(3)
"""


def test_a_process_that_ends_during_a_dial_keeps_its_status():
    ended = subprocess.run([sys.executable, "-c", ENDS_DURING_A_DIAL], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr) == (3, "")


@in_cluster
async def test_a_node_answers_a_sounding_and_a_knock_at_silence_leaves_nothing_to_wait_for(cluster):
    a = await cluster.start("a")
    assert await asyncio.to_thread(sounding.round_trip_s, a.node.endpoints[0], 30)
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        silent.setblocking(False)
        before, address = set(threading.enumerate()), Address(*silent.getsockname())
        knock = asyncio.create_task(Transport("knock", print).knock(a._dialer._pass(), address))
        await asyncio.get_running_loop().sock_recv(silent, 1)
        knock.cancel()
        await asyncio.wait([knock])
        assert all(thread.daemon for thread in set(threading.enumerate()) - before)
