import subprocess
import sys

import pytest

# The dial is refused at the worst moment: when the interpreter, as it shuts down, deletes what answers it.
DIALLING = """
import json, socket, sys, threading, time
import zenoh
from baton_agent.cli.main import main

server = socket.create_server(("127.0.0.1", 0))
connect = {"endpoints": [f"tcp/127.0.0.1:{server.getsockname()[1]}"], "timeout_ms": 0, "exit_on_failure": True}
settings = {"mode": "client", "connect": connect, "scouting": {"multicast": {"enabled": False}}}
threading.Thread(target=zenoh.open, args=[zenoh.Config.from_json5(json.dumps(settings))], daemon=True).start()

class Answerer:
    def __del__(self, hang_up=server.accept()[0].close, sleep=time.sleep):
        hang_up()
        sleep(2)

sys.answerer = Answerer()
main()
"""


@pytest.mark.parametrize(("argument", "status", "words"), [("--version", 0, "baton "), ("--no-such", 2, "--no-such")])
def test_a_command_that_ends_during_a_dial_keeps_its_status_and_its_words(argument, status, words):
    ended = subprocess.run([sys.executable, "-c", DIALLING, argument], capture_output=True, text=True, check=False)
    assert ended.returncode == status, ended.stderr
    assert words in ended.stdout + ended.stderr
