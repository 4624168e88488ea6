"""A real `baton collector`, and the commands that read from it."""

import contextlib
import http.client
import json
import ssl
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from baton_agent.cli.events import events
from baton_agent.cli.logs import logs
from baton_agent.diagnostics import echo, reading
from baton_agent.diagnostics.events import Logged
from baton_agent.diagnostics.query import Query
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.diagnostics.standalone.access import EVENTS, NODE_HEADER, PURPOSE, RECORDS, Access
from baton_agent.errors import BatonError
from baton_agent.mesh.keys import Key
from baton_agent.mesh.settings import Settings
from baton_agent.node.folder import StateFolder
from tests.agent.diagnostics.records import is_whole, line, own_records
from tests.harness import Node, wait_for


class Collector:
    def __init__(self, folder):
        self.node, self.listen = Node(folder), "127.0.0.1:0"

    def start(self):
        self.process = self.node.start("collector", "--listen", self.listen)
        self.send, self.read = (self.process.stdout.readline().strip().partition("=")[2] for _ in range(2))
        self.listen = str(Access.parse(self.send).address)

    def kill(self):
        self.process.kill()
        assert "Traceback" not in self.process.communicate()[1]

    def records(self, node, **query):
        return list(reading.records(StateFolder(self.node.state), Query(node, **query), self.read))

    @contextlib.contextmanager
    def sending(self, folder, name, run=None):
        with Recorder.running(StateFolder(folder), Settings(name), self.send, run) as recorder:
            yield lambda text, source="agent": recorder.journal.record(Logged(source, "info", text))

    def post(self, route, body, access, headers=()):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        with contextlib.closing(http.client.HTTPSConnection(self.listen, context=context)) as connection:
            connection.request("POST", route, body, {"Authorization": f"Bearer {access.token}", **dict(headers)})
            return connection.getresponse().status


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    (collector := Collector(tmp_path_factory.mktemp("collector"))).start()
    yield collector
    collector.kill()


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    monkeypatch.setattr("baton_agent.diagnostics.recorder._LAST_DELIVERY_S", 60)


@pytest.fixture
def invoke(tmp_path):
    def invoke(command, *arguments):
        (application := typer.Typer()).command()(command)
        return CliRunner().invoke(application, arguments, env={"BATON_STATE": str(tmp_path)}, catch_exceptions=False)

    return invoke


def test_a_node_with_a_damaged_invite_tells_the_collector_and_its_own_journal_why(collector, tmp_path, invoke):
    variables = {"BATON_COLLECTOR": collector.send, "BATON_RUN": "trial-1", "BATON_JOIN": "baton1_SECRET"}
    assert "The invite is damaged" in Node(tmp_path, environment=variables).refusal("serve", "--name", "rented")
    records = list(own_records(tmp_path / "journal"))
    assert {each.run for each in records} == {"trial-1"} and "SECRET" not in repr(records)
    for source in ((), ("--collector", collector.read)):
        output = invoke(events, "--node", "RENTED", "--kind", "join-failed,node_stopped", "--json", *source).stdout
        failed, stopped = (json.loads(each)["event"] for each in output.splitlines())
        assert failed["reason"].startswith("The invite is damaged") and failed["reason"] in stopped["reason"]
        assert stopped["clean"] is False


def test_a_follower_sees_each_event_once_though_both_sides_restart(collector, tmp_path):
    gaps = []
    followed = reading.records(StateFolder(tmp_path), Query("mover", follow=True), collector.read, gaps.append)

    def next_text():
        return next(each.event.text for each in followed if isinstance(each.event, Logged))

    with collector.sending(tmp_path, "mover") as say:
        say("before")
        assert next_text() == "before"
        addresses = (collector.send, collector.read)
        collector.kill()
        say("meanwhile")
    collector.start()
    assert (collector.send, collector.read) == addresses
    with collector.sending(tmp_path, "mover") as say:
        say("after")
        assert [next_text(), next_text()] == ["meanwhile", "after"]
    assert is_whole(collector.records("mover"))


def test_logs_are_chosen_by_node_source_and_run_and_shown_as_text(collector, tmp_path, invoke):
    for run in ("first", "second"):
        with collector.sending(tmp_path, "talker", run) as say:
            say(f"{run} \x1b[2J猫\u2028\n2020-01-01 forged", "Alpha.layers-0-9")
            say(f"{run} agent")
    chosen = ("--collector", collector.read, "--node", "talker")
    output = invoke(logs, *chosen, "--source", "alpha", "--run", "first").stdout
    assert output.endswith(" talker Alpha.layers-0-9: first \\x1b[2J猫\u2028\n    2020-01-01 forged\n")
    assert output.count("talker") == 1
    assert json.loads(invoke(logs, *chosen, "--last", "1", "--json").stdout)["event"]["text"] == "second agent"
    assert " talker node_stopped clean=true " in invoke(events, *chosen).stdout
    with pytest.raises(BatonError, match="no records of a node named nobody"):
        invoke(logs, "--collector", collector.read, "--node", "nobody")
    with pytest.raises(BatonError, match="Did you mean worker_exited"):
        invoke(events, "--kind", "worker_exit")


def test_the_token_for_sending_neither_reads_nor_speaks_for_another_node(collector):
    send, read, key, victim = Access.parse(collector.send), Access.parse(collector.read), Key.generate(), Key.generate()
    signature = key.sign(PURPOSE, send.pin.encode())
    own = {NODE_HEADER: (key.public + signature).hex()}
    assert collector.post(RECORDS, b'{"query": {}}', send) == 401
    assert collector.post(EVENTS, line(1, node=key.id), read, own) == 401
    for proof in ("", "zz", (victim.public + signature).hex()):
        assert collector.post(EVENTS, line(1, node=victim.id), send, {NODE_HEADER: proof}) == 401
    assert collector.post(EVENTS, line(1, node=victim.id) + line(2, node=key.id), send, own) == 200
    assert collector.post(RECORDS, b"[", read) == 400
    assert [each.sequence for each in collector.records(key.id)] == [2]
    with pytest.raises(BatonError, match="no records"):
        collector.records(victim.id)


def test_a_wrong_address_is_explained_and_never_repeated(collector, tmp_path):
    read = Access.parse(collector.read)
    for address, words in (
        (collector.send, "may only send"),
        (collector.read[:40], "not a collector's address"),
        (replace(read, token="0" * 32).line(), "refused the token"),
        (replace(read, pin="0" * 32).line(), "is not the collector that gave out this address"),
    ):
        with pytest.raises(BatonError, match=words) as caught:
            reading.copy(StateFolder(tmp_path), tmp_path / "copy", collector=address)
        assert address[11:40] not in str(caught.value)


def test_the_echo_answers_only_questions_and_with_no_more_than_it_got(collector):
    assert wait_for(lambda: echo.ping(collector.send)) > 0
    with echo.connected(Access.parse(collector.send).address) as probe:
        probe.settimeout(60)
        for ignored in (b"", b"x", echo.ANSWER + b"loop", echo.QUESTION + bytes(2000)):
            probe.send(ignored)
        probe.send(echo.QUESTION + b"last")
        assert probe.recv(9999) == echo.ANSWER + b"last"
    assert len(echo.ANSWER) == len(echo.QUESTION)
