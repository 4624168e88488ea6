import contextlib
import json
import os

import pytest

from baton_agent.diagnostics.query import Query
from baton_agent.diagnostics.shelf import Limits, parsed
from baton_agent.diagnostics.store import Room, Source, Store, admitted
from tests.agent.diagnostics.records import NODE, OTHER, line

ROOM = Room(Limits(100_000, 1000), 1_000_000, 3)


def test_a_node_that_floods_the_store_pushes_out_only_its_own_past(tmp_path):
    store = Store(tmp_path, ROOM)
    for node, count in ((NODE, 30), (OTHER, 400)):
        for n in range(1, count + 1):
            store.append(node, [line(n, node=node, text="x" * 10_000)])
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.jsonl")) <= ROOM.total_bytes
    assert len(list(parsed(store.lines(NODE)))) == 30
    flood = [each.sequence for each in parsed(store.lines(OTHER))]
    assert flood == list(range(flood[0], 401)) and 300 < flood[0] < 360
    assert Store(tmp_path).nodes() == [Source(NODE, "node-a"), Source(OTHER, "node-b")]


def test_a_sender_that_invents_nodes_neither_locks_out_the_others_nor_takes_their_share(tmp_path):
    store = Store(tmp_path, ROOM)
    for n in range(1, 21):
        store.append(NODE, [line(n, text="x" * 10_000)])
    for invented in (f"{number:016x}" for number in range(50)):
        with contextlib.suppress(OSError):
            store.append(invented, [line(n, node=invented, text="x" * 10_000) for n in range(1, 15)])
    store.append(NODE, [line(21)])
    assert [each.sequence for each in parsed(store.lines(NODE))] == list(range(1, 22))
    assert len(store._shelves) == len(store.nodes()) < 10


def test_newcomers_beyond_the_room_displace_only_a_node_that_has_long_been_silent(tmp_path):
    store, nodes = Store(tmp_path, ROOM), [digit * 16 for digit in "1234"]
    for node in nodes[:3]:
        store.append(node, [line(1, node=node)])
    with pytest.raises(OSError, match="as many nodes"):
        store.append(nodes[3], [line(1, node=nodes[3])])
    for path in (tmp_path / nodes[1], *store.shelf(nodes[1]).files()):
        os.utime(path, (0, 0))
    store.append(nodes[3], [line(1, node=nodes[3])])
    assert [source.id for source in store.nodes()] == [nodes[0], *nodes[2:]]


@pytest.mark.parametrize(
    "change",
    [
        {"node": OTHER},
        {"name": "a\nb"},
        {"run": 7},
        {"process": "../x"},
        {"sequence": "1"},
        {"sequence": 0},
        {"wall_s": 1e300},
        {"monotonic_s": None},
        {"kind": []},
        {"event": 1},
        {"kind": "invented", "event": {"grows": [1e15] * 20_000}},
        {"event": {"source": "", "level": "", "text": "x" * 300_000}},
    ],
)
def test_a_record_that_is_unsound_or_anothers_is_dropped_and_its_neighbours_kept(change):
    unsound = json.dumps(json.loads(line(2)) | change).replace("1000000000000000.0", "1e15").encode()
    assert admitted(b"\n".join([line(1), unsound, b"[]", b"\xff{", line(3)]), NODE) == [line(1), line(3)]


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"extra": 1}, ("log", {"source": "agent", "level": "info", "text": ""})),
        ({"kind": "paused", "event": {"late_s": 2.0, "extra": 1}}, ("paused", {"late_s": 2.0})),
        ({"kind": "new", "event": {"a": [1]}}, ("unknown", {"sent_as": "new", "fields": {"a": [1]}})),
        ({"event": {"source": 1}}, ("unknown", {"sent_as": "log", "fields": {"source": 1}})),
    ],
)
def test_a_record_from_another_release_is_kept(change, kept):
    (stored,) = admitted(json.dumps(json.loads(line(1)) | change).encode(), NODE)
    assert (json.loads(stored)["kind"], json.loads(stored)["event"]) == kept
    assert admitted(stored, NODE) == [stored]


def test_a_sender_cannot_choose_its_name_where_the_roster_gives_one():
    assert json.loads(*admitted(line(1), NODE, "rented"))["name"] == "rented"


def test_a_damaged_line_costs_only_itself(tmp_path):
    Store(tmp_path).append(NODE, [line(n, text="text 3" if n % 2 else "text 2") for n in (1, 2, 3, 4)])
    (file,) = (tmp_path / NODE).iterdir()
    file.write_bytes(file.read_bytes().replace(b'"text 2"', b"\xff\0"))
    assert [each.sequence for each in parsed(Store(tmp_path).lines(NODE))] == [1, 3]
    assert b"text 3" in b"".join(page.line() for page in Store(tmp_path).pages(Query(run="run"), {}))
