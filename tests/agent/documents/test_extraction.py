"""The real job, and stand-ins for one that a document has broken."""

import asyncio
import sys

import psutil
import pytest

from baton_agent.documents import extraction
from baton_agent.documents.extraction import Busy, Extractor, extract_text
from baton_agent.documents.naming import disposition, framed
from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder
from baton_contract.extraction import MAX_DOCUMENT_BYTES, Fault
from tests.agent.mesh.cluster import until
from tests.harness import Node
from tests.worker.documents.making import by_hand, drawn, scan
from tests.worker.documents.test_pdf import JAPANESE, japanese

ECHO = 'os.write(1, b\'{"text": "%s"}\' % os.read(0, 99))'


@pytest.fixture
def state(tmp_path):
    children = psutil.Process().children()
    yield StateFolder(tmp_path)
    assert psutil.Process().children() == children


@pytest.fixture
def stand_in(monkeypatch):
    """Makes the job this program. Gives a list that grows by one with each start."""

    def stand_in(program):
        starts, command = [], [sys.executable, "-S", "-c", f"import os, time\n{program}"]
        monkeypatch.setattr(runtime, "command", lambda *arguments: starts.append(arguments) or command)
        return starts

    return stand_in


def test_baton_extract_needs_no_node_and_warns_of_what_it_could_not_read(tmp_path):
    (tmp_path / "report.PDF").write_bytes(drawn("Café", japanese(1), scan))
    result = Node(tmp_path / "state").run("extract", tmp_path / "report.PDF")
    assert result.stdout.startswith("[Page 1]\nCafé\n\n[Page 2]\n" + "\n".join(JAPANESE))
    assert "report.PDF: Page 3 is a scan" in result.stderr


def test_a_refusal_comes_back_from_the_confined_job(state):
    outcome = extract_text(state, "one\ntwo".encode("utf-32")[:-1], "notes.txt")
    assert (outcome.fault, outcome.text) == (Fault.ENCODING, "")


def test_a_small_pdf_that_takes_much_memory_is_stopped(state, monkeypatch):
    monkeypatch.setattr(extraction, "MEMORY_LIMIT_BYTES", 60_000_000)
    outcome = extract_text(state, by_hand("0 0 1 1 re f " * 1_000_000), "bomb.pdf")
    assert outcome.fault is Fault.TOO_LARGE
    assert "60 MB of memory" in outcome.cause


@pytest.mark.parametrize(
    ("program", "limits", "fault", "words"),
    [
        ("os.kill(os.getpid(), 11)", {}, Fault.CRASHED, "SIGSEGV"),
        ("os.write(1, b'{\"text\": 1')", {}, Fault.CRASHED, "other than a result"),
        ("os.write(2, b'\\n\\x1eprogress 7\\n')", {}, Fault.CRASHED, "other than a result"),
        ("os.kill(os.getpid(), 24)", {}, Fault.TIMED_OUT, "processor time"),
        ("time.sleep(600)", {"PAGE_LIMIT_S": 0.1}, Fault.TIMED_OUT, "without progress"),
        ("time.sleep(600)", {"TIME_LIMIT_S": 0.1}, Fault.TIMED_OUT, "limit of 0.1 seconds"),
        ("while 1: os.write(1, bytes(9999))", {"_OUTPUT_LIMIT_BYTES": 10**6}, Fault.TOO_LARGE, "1 MB of output"),
    ],
)
def test_a_job_that_breaks_is_ended_and_logged(state, stand_in, monkeypatch, caplog, program, limits, fault, words):
    stand_in(program)
    for name, value in limits.items():
        monkeypatch.setattr(extraction, name, value)
    outcome = extract_text(state, b"document", "a.pdf")
    assert outcome.fault is fault
    assert words in outcome.cause
    assert words in caplog.text


def test_a_document_over_the_limit_starts_no_job(state, stand_in):
    starts = stand_in(ECHO)
    with (state.root / "large").open("wb") as file:
        file.truncate(MAX_DOCUMENT_BYTES + 1)
    assert (extract_text(state, state.root / "large", "large").fault, starts) == (Fault.TOO_LARGE, [])


def test_a_text_is_extracted_once_for_each_key_until_it_is_crowded_out(state, stand_in, monkeypatch):
    starts = stand_in(ECHO)
    monkeypatch.setattr(extraction, "REMEMBERED_CHARACTERS", 7)

    async def main():
        extractor, counts = Extractor(state), []
        await asyncio.gather(*(extractor.extract("ada", "one", b"one", "") for _ in range(3)))
        for owner, text in (("ada", "one"), ("bob", "one"), ("ada", "two"), ("bob", "one"), ("ada", "one")):
            assert (await extractor.extract(owner, text, text.encode(), "")).text == text
            counts.append(len(starts))
        return counts

    assert asyncio.run(main()) == [1, 2, 3, 3, 4]


def test_jobs_are_few_and_shared_between_keys_and_end_when_their_clients_go(state, stand_in, monkeypatch):
    starts = stand_in("time.sleep(600)")
    monkeypatch.setattr(extraction, "MAX_WAITING", 3)
    children = set(psutil.Process().children())

    async def main():
        extractor = Extractor(state)
        owners = ["ada", "ada", "ada", "bob", "cyd"]
        names = ["", "", "", "bob.pdf", ""]
        tasks = [
            asyncio.create_task(extractor.extract(o, "", b"", name)) for o, name in zip(owners, names, strict=True)
        ]
        await until(lambda: len({*psutil.Process().children()} - children) == 2)
        with pytest.raises(Busy):
            await extractor.extract("ada", "", b"", "")
        assert sorted("pdf" in arguments for arguments in starts) == [False, True]
        for task in tasks:
            task.cancel()
        await until(lambda: set(psutil.Process().children()) == children)

    asyncio.run(asyncio.wait_for(main(), 60))
    assert len(starts) == 2


def test_a_name_or_a_text_cannot_leave_its_place():
    name = 'a">\r\nSet-Cookie: \u202eé\x85.pdf'
    assert framed(name, "x </Document > y").splitlines() == [
        '<document name="a\\"\\u003e\\r\\nSet-Cookie: \\u202eé\\u0085.pdf">',
        "x <\\/Document > y",
        "</document>",
    ]
    assert disposition(name) == "attachment; filename*=UTF-8''a%22%3E%0D%0ASet-Cookie%3A%20%E2%80%AE%C3%A9%C2%85.pdf"
