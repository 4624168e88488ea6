"""The summary's text, the archive, and the command, on stored events."""

import dataclasses
import io
import random
import subprocess
import typing
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Literal

import pytest
from markdown_it import MarkdownIt

from baton_agent.cli.bundle import bundle, parse_since
from baton_agent.diagnostics import events
from baton_agent.diagnostics.report import archive, making
from baton_agent.diagnostics.report.packing import Packer
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from tests.agent.diagnostics.report.scenes import Bundle
from tests.agent.diagnostics.report.stories import SEGFAULT, START_S, Story, exited, id_of
from tests.killing import small_disk

MARKS = [
    "`",
    "``",
    "\\",
    "*",
    "_",
    "<b>",
    "[x](y)",
    "![x](y)",
    "|",
    "\n# ",
    "\n",
    "\r",
    "\x1b[2J",
    "&lt;",
    "~~",
    " ",
    "a",
]


def rendering(markdown):
    """The kinds of all the elements that a reader's viewer would make."""
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)
    inline = {child.type for block in blocks for child in block.children or ()}
    return [block.type for block in blocks], inline - {"code_inline"}


def quoting(text):
    end = exited("refused", cause=f"said {text}x", lines=["first", f"{text}x"], deployment=f"x{text}x")
    story = Story("a", "b").runs("a b", 0, 9).at(5, "b", end, events.RequestFinished(f"x{text}x", "ok", 1.0))
    return story.at(6, "a", events.RegisterName(f"x{text}x", 1, None, None)).told()


@pytest.mark.parametrize("seed", range(25))
def test_whatever_a_node_says_stays_text(seed):
    told = quoting("".join(random.Random(seed).choices(MARKS, k=8)))
    assert rendering(told.markdown) == (rendering(quoting("plain").markdown)[0], {"text"})
    assert not set(told.markdown + told.terminal) & {"\x1b", "\r"}
    assert len(told.terminal.splitlines()) == 4


def anything(chance, annotation):
    """A value that a compute node could get past the collector."""
    annotation = getattr(annotation, "__value__", annotation)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if dataclasses.is_dataclass(annotation):
        return annotation(
            *(anything(chance, each) for each in typing.get_type_hints(annotation).values() if each != ClassVar[str])
        )
    if origin is tuple:
        return tuple(anything(chance, arguments[0]) for _ in range(chance.randrange(3)))
    if origin is dict:
        return {anything(chance, str): anything(chance, arguments[1]) for _ in range(chance.randrange(3))}
    if origin:
        return chance.choice(arguments) if origin is Literal else anything(chance, chance.choice(arguments))
    words = [
        "",
        "relay",
        "dead",
        "dead",
        "alive",
        "suspect",
        "left",
        "error",
        "{x}",
        *map(id_of, ["a", "b", "relay", "z"] * 2),
    ]
    values = {str: words, int: [0, 1, 2, -1, 2**63], float: [0.0, 3.0, 9.0, -5.0, 1e308], bool: [True, False]}
    return chance.choice(values.get(annotation, [None]))


@pytest.mark.parametrize("seed", range(15))
def test_no_events_however_senseless_cost_the_operator_the_summary(seed):
    chance, names = random.Random(seed), ["a", "b", "relay"]
    story = Story(*names).runs("a b relay", 0, 40).runs("a b relay", 41, 80)
    kinds = [*events.KINDS.values(), *[events.MemberChanged] * 20]
    for _ in range(120):
        story.at(chance.randrange(81), chance.choice(names), anything(chance, chance.choice(kinds)))
    assert story.told(now_s=chance.choice([None, 80, 200])).markdown.startswith(("# First cause: ", "# Healthy"))


def test_a_name_with_an_underscore_can_be_searched_for():
    assert "- Node: gpu_1\n" in Story("gpu_1").runs("gpu_1", 0, 9).at(5, "gpu_1", SEGFAULT).told().markdown


def test_the_summary_gives_lifetimes_counts_incarnations_sizes_and_delays():
    story = Story("a", "b", ahead_s={"b": 90}).runs("a", 0, 100).runs("b", 0, 20, stops=True).runs("b", 30, 100)
    story.loses(40, "a", "b", back_s=60).at(60, "b", events.Refuted(2)).delays(70, "a", "b", 1.5, "direct")
    for first_token_s in (0.1, 0.2, 5):
        story.at(80, "a", events.RequestFinished("big", "ok", 9.0, first_token_s=first_token_s))
    markdown = story.photographs(90, "a").told(now_s=100).markdown
    for row in (
        "| b | member | b | 1.0 | run | 2025-03-01 00:00:00 | 2025-03-01 00:00:20 | 20 s | stopped cleanly |",
        "| 2025-03-01 00:00:30 | 2025-03-01 00:01:40 | 70 s | running |",
        "- The view of b: The process of b lived through that time, and did not list a as dead.",
        "| b | 2 | 2 | 1 | 1 | 1 |",
        "| a | b | direct | 4.0 ms | 3, up to 1.5 s | 9 in 900 B | 8 in 800 B | 300 B |",
        "| big | 3 ok | 200 ms | 5,000 ms |",
        "| b | +90.000 s, to within 0.001 s |",
        "| b | 51 | enrolled 2, heartbeat 45, node_started 2, node_stopped 1, refuted 1 |",
    ):
        assert row in markdown


@pytest.fixture
def state(tmp_path, monkeypatch):
    """A collector's folder, with two nodes whose clocks are an hour apart."""
    monkeypatch.setenv("BATON_STATE", str(tmp_path / "state"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    story = Story("a", "b", ahead_s={"b": -3600}).runs("a b", 0, 20, stops=True).photographs(3, "b")
    story.at(5, "a", events.Logged("agent", "info", "before")).at(6, "b", SEGFAULT)
    story.at(15, "b", events.Logged("../../big.layers-4-7", "output", "after\n\x1b[2J"))
    story.store((state := StateFolder.locate()).collected)
    return state


def test_a_bundle_holds_each_nodes_files_and_one_corrected_timeline(state, tmp_path, capsys):
    for _ in range(2):  # it replaces an earlier one
        bundle(path := tmp_path / "out.tar.gz")
    made = Bundle(path)
    assert list(made.files) == [
        *("summary.md", "timeline.jsonl", "nodes/a/events.jsonl", "nodes/a/logs/agent.log", "nodes/b/events.jsonl"),
        *("nodes/b/logs/_._.._big.layers-4-7.log", "nodes/b/snapshots.jsonl"),
    ]
    assert made.files["nodes/b/logs/_._.._big.layers-4-7.log"] == b"2025-03-01T00:00:15.000Z after\n    \\x1b[2J\n"
    told = [(each["time"][17:], each["name"]) for each in made.lines("timeline.jsonl") if each["kind"] != "heartbeat"]
    assert told[4:-2] == [("03.000Z", "b"), ("05.000Z", "a"), ("06.000Z", "b"), ("15.000Z", "b")]
    assert made.lines("nodes/b/events.jsonl")[0]["wall_s"] == START_S - 3600
    assert capsys.readouterr().out.startswith("First cause: The worker on node b")
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_bundle_in_many_pieces_is_whole_to_tar(state, tmp_path, monkeypatch):
    bundle(whole := tmp_path / "whole.tar.gz")
    monkeypatch.setattr(archive, "_BUFFER_BYTES", 500)
    bundle(pieces := tmp_path / "pieces.tar.gz")
    (out := tmp_path / "out").mkdir()
    assert subprocess.run(["tar", "-xzf", pieces, "-C", out], capture_output=True, check=True).stderr == b""
    unpacked = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert unpacked == Bundle(whole).files


def test_a_bundle_keeps_the_events_of_another_release(state, tmp_path):
    (path,) = (state.collected / id_of("a")).iterdir()
    path.write_bytes(path.read_bytes().replace(b'{"kind":"log"', b'{"kind":"novel"'))
    bundle(out := tmp_path / "out.tar.gz")
    assert "novel" in [each["kind"] for each in Bundle(out).lines("timeline.jsonl")]
    assert "were lost" not in Bundle(out).summary


def test_a_full_disk_for_the_pieces_is_not_lost_in_their_thread(tmp_path):
    with small_disk(disk := tmp_path / "disk", 2**20) as leave, ThreadPoolExecutor(1) as thread:
        leave(0)
        (packer := Packer(disk / "files", thread)).append({"summary.md": b"Healthy"})
        with pytest.raises(OSError, match="No space left"):
            packer.finish()


def test_since_leaves_out_what_came_before(state, tmp_path):
    with state.claim():  # as a running collector does, whose nodes have all stopped
        bundle(path := tmp_path / "out.tar.gz", since="2025-03-01 01:00:10+01:00")
    assert Bundle(path).title == "# Healthy: nothing went wrong."
    assert min(each["time"] for each in Bundle(path).lines("timeline.jsonl")) == "2025-03-01T00:00:10.000Z"


def test_times_are_read_as_operators_write_them():
    written = ["90m", "1.5H", " 2025-03-01T00:30 ", "2025-03-01 00:30:00 UTC", "2025-03-01t00:30z"]
    assert {parse_since(text, START_S + 7200) for text in written} == {START_S + 1800}
    for text, words in (("yesterday", "is not a time"), ("5", "is not a time"), ("2025-03-02", "in the future")):
        with pytest.raises(BatonError, match=words):
            parse_since(text, START_S)


def test_a_refusal_names_its_cause_and_destroys_nothing(state, tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    for path, options, words in (
        (notes, {}, "exists, and is not a bundle"),
        (tmp_path, {}, "is a folder"),
        (tmp_path / "no/where.tar.gz", {}, "Could not write the bundle to"),
        (tmp_path / "out.tar.gz", {"run": "other"}, "no events of a run named other"),
    ):
        with pytest.raises(BatonError, match=words):
            bundle(path, **options)
    assert notes.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "state"]


def test_a_folder_where_no_node_ran_says_so(tmp_path):
    with pytest.raises(BatonError, match="no node has run there"):
        making.make(StateFolder(tmp_path), io.BytesIO(), print)


def test_a_full_disk_for_the_bundle_leaves_no_part_of_one(state, tmp_path):
    with small_disk(disk := tmp_path / "disk", 2**20) as leave:
        leave(0)
        with pytest.raises(BatonError, match="No space left"):
            bundle(disk / "out.tar.gz")
        assert [path.name for path in disk.iterdir()] == ["ballast"]
