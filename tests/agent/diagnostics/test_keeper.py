import logging
import os
import sqlite3
import sys
import time

import pytest

from baton_agent.diagnostics import keeper as keeping
from baton_agent.diagnostics import logs
from baton_agent.diagnostics.delivery import ClockSample, Receipt, unsent
from baton_agent.diagnostics.events import DiskChanged, Dropped, Heartbeat, Logged, NodeStopped, WorkerExited
from baton_agent.diagnostics.journal import Journal
from baton_agent.diagnostics.keeper import Keeper
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.diagnostics.shelf import parsed
from baton_agent.diagnostics.standalone.access import Access
from baton_agent.diagnostics.store import admitted
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.keys import Key
from baton_agent.node.folder import new_secret
from baton_agent.node.jobs import JobRefused
from tests.agent.diagnostics.records import NODE, is_whole, own_records
from tests.harness import wait_for
from tests.killing import small_disk

CRASH = WorkerExited("alpha", 0, 3, 1, "signal", None, "SIGSEGV", "was killed", True, ("last",))


def said(text):
    return Logged("agent", "info", text)


def sent(keeper, marks):
    return list(parsed(b"".join(unsent(keeper, marks)).splitlines()))


def test_a_workers_end_is_on_disk_before_recording_it_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(keeping, "_URGENT_S", 60)
    keeper = Keeper(journal := Journal(), tmp_path)
    for count in range(1, 20):
        journal.record(CRASH)
        assert sum(each.event == CRASH for each in own_records(tmp_path)) == count
    keeper.close(60)


def test_a_disk_that_hangs_holds_up_neither_recording_nor_delivery(tmp_path, monkeypatch):
    keeper, marks = Keeper(journal := Journal(), tmp_path), {}
    journal.record(said("first"))
    assert sent(keeper, marks)
    wait_for(lambda: list(own_records(tmp_path)))
    (file,) = tmp_path.iterdir()
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "pipe").replace(file)  # opening it to write now waits for ever
    journal.record(CRASH)
    monkeypatch.setattr(keeping, "_URGENT_S", 1e6)  # only the first of many ends may wait for it
    journal.record(CRASH)
    assert [each.event for each in sent(keeper, marks)].count(CRASH) == 2
    reader = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    keeper.close(60)
    os.close(reader)


def test_on_a_full_disk_events_are_delivered_from_memory_and_written_when_there_is_room(tmp_path):
    with small_disk(tmp_path / "disk", 1 << 20) as leave:
        leave(0)
        keeper = Keeper(journal := Journal(), folder := tmp_path / "disk/journal")
        journal.record(CRASH)
        crash, disk = wait_for(lambda: len(records := sent(keeper, {})) > 1 and records)
        assert crash.event == CRASH and not list(own_records(folder))
        assert disk.event == DiskChanged("full", str(folder.parent), 0, "No space left on device")
        leave(1 << 20)
        keeper.close(60)
        assert is_whole(own_records(folder))


def test_a_node_sends_what_its_earlier_lives_could_not(tmp_path):
    marks = {}
    for life in range(3):
        keeper = Keeper(journal := Journal(), tmp_path)
        journal.record(said(f"{life} early"))
        texts = [each.event.text for each in sent(keeper, marks) if isinstance(each.event, Logged)]
        assert texts == [f"{life - 1} late"] * bool(life) + [f"{life} early"]
        journal.record(said(f"{life} late"))
        keeper.close(60)


def test_a_secret_that_an_error_quotes_is_struck_out_and_any_text_can_be_kept(tmp_path):
    keeper = Keeper(journal := Journal(), tmp_path)
    address = Access.granted(Key.generate(), "read", Address("host", 1)).line()
    journal.record(said(f"'{new_secret()}' baton1_{'Ab-_9' * 90}, {address} /tmp/baton-x \udcff"))
    keeper.close(60)
    assert next(own_records(tmp_path)).event.text == "'[secret]' [secret], [secret]@host:1 /tmp/baton-x ?"


def test_a_name_or_a_run_that_looks_like_a_secret_is_still_delivered(tmp_path):
    keeper = Keeper(journal := Journal("baton2_gpu-worker-east-1", "baton1_nightly_2025_03_01"), tmp_path)
    journal.node = NODE
    journal.record(said("first"))
    assert admitted(b"".join(unsent(keeper, {})), NODE)
    keeper.close(60)


def test_a_journal_that_cannot_be_written_says_why_once(tmp_path, caplog):
    (folder := tmp_path / "journal").touch()
    keeper = Keeper(journal := Journal(), folder)
    journal.record(said("first"))
    wait_for(lambda: caplog.messages)
    keeper.close(60)
    (message,) = caplog.messages
    assert str(folder) in message and "File exists" in message


def test_a_subscriber_that_fails_costs_the_others_nothing():
    journal, heard = Journal(), []
    journal.subscribe(lambda _: 1 / 0)
    journal.subscribe(heard.append)
    for text in "ab":
        journal.record(said(text))
    assert [(each.sequence, each.event.text) for each in heard] == [(1, "a"), (2, "b")]


def test_a_flood_of_lines_is_thinned_and_counted():
    journal, heard = Journal(), []
    journal.subscribe(lambda record: heard.append(record.event))
    lines = logs.Lines(journal, "alpha.layers-0-2")
    for _ in range(20_000):
        lines.add("again")
    lines.flush()
    kept = sum(isinstance(event, Logged) for event in heard)
    assert logs.BURST_LINES <= kept < 2000
    assert kept + sum(event.count for event in heard if isinstance(event, Dropped)) == 20_000


@pytest.mark.parametrize("logger", ["uvicorn.error", "asyncio"])
def test_a_logged_exception_gives_its_type_and_place_but_not_what_it_quotes(logger):
    prompt = "canary".upper()
    try:
        try:
            int(prompt)
        except ValueError as error:
            harmless = [ImportError("No module named torch"), sqlite3.OperationalError("disk I/O error")]
            raise ExceptionGroup(prompt, [KeyError(prompt), JobRefused(prompt), *harmless]) from error
    except ExceptionGroup:
        message = f"Exception in callback take({prompt})\nhandle: {prompt}" if logger == "asyncio" else "It failed"
        record = logging.LogRecord(logger, logging.ERROR, "", 0, message, (), sys.exc_info())
    logging.Formatter().format(record)  # as another handler may have
    text = logs.Formatter().format(record)
    assert prompt not in text
    assert all(
        part in text for part in ("int(prompt)", "ValueError", "KeyError", "No module named torch", "disk I/O error")
    )


def test_a_clock_sample_leaves_out_the_collectors_own_time():
    sample = ClockSample.of("them", 1100.0, Receipt(received_s=1000.5, answered_s=1007.5), 1108.0)
    assert sample == ClockSample("them", ahead_s=100.0, round_trip_s=1.0)


@pytest.mark.parametrize("during_the_sample", [False, True])
def test_no_heartbeat_carries_a_sample_that_a_step_of_the_clock_has_spoilt(tmp_path, monkeypatch, during_the_sample):
    recorder, heard = Recorder(journal := Journal(), tmp_path), []
    journal.subscribe(lambda record: heard.append(record.event))
    recorder.note_sample(ClockSample.of("them", 1000.0, Receipt(1000.5, 1000.5), 1001.0 - 60 * during_the_sample))
    if not during_the_sample:
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
    recorder.stop(NodeStopped(True, ""))
    recorder.keeper.close(60)
    assert not [event for event in heard if isinstance(event, Heartbeat) and event.reference]
