"""The benchmark's own judgement. Nothing here is timed."""

import contextlib
from dataclasses import dataclass

import pytest

from tests.benchmarks import edits
from tests.benchmarks.client import Reply
from tests.benchmarks.race import Turns, Versus, compare
from tests.benchmarks.report import Figure
from tests.benchmarks.rows import Options, Row, run, select
from tests.benchmarks.works import DECODING, FIRST_TOKEN, TOTAL


@dataclass(frozen=True)
class System:
    name: str
    is_peer: bool = False


def turns(text, first_at_s, ended_at_s):
    return Turns([[Reply(text, 11, 20, 0, 0, first_at_s, ended_at_s)]], [0])


@pytest.mark.parametrize(("metric", "ratio"), [(DECODING, 4), (TOTAL, 3), (FIRST_TOKEN, 2)])
def test_a_ratio_above_one_means_that_ours_is_faster(metric, ratio):
    ours, theirs = System("ours"), System("theirs", is_peer=True)
    results = {ours: turns("a", 1, 2), theirs: turns("b", 2, 6)}
    assert compare("work", metric, Versus(ours, theirs, ratio), results).ratio == pytest.approx(ratio)
    assert not compare("work", metric, Versus(theirs, ours, 1), results).met
    assert "the answers differ" in str(compare("work", metric, Versus(ours, theirs, 1, same_answers=True), results))


def test_a_failing_row_loses_nothing_else_and_a_system_runs_once_for_its_rows():
    events = []

    class Logged(System):
        @contextlib.contextmanager
        def running(self, _):
            events.append("start")
            yield self.name
            events.append("stop")

    def breaks(_, server):
        yield Figure("before", server(system), 1)
        raise OSError("no | room")

    def works(_, server):
        yield Figure("after", server(system), 1)

    system = Logged("up")
    rows = [Row("a/breaks", breaks, (system,)), Row("a/works", works, (system,)), Row("a/last", lambda *_: [])]
    for row, figures, _ in run(rows, Options()):
        events.append((row.name, [figure.problem for figure in figures]))
    assert events == ["start", ("a/breaks", ["", "OSError: no / room"]), ("a/works", [""]), "stop", ("a/last", [])]


@pytest.mark.parametrize(
    ("names", "chosen"),
    [([], ["a/one", "b"]), (["a"], ["a/one"]), (["b", "a/long"], ["a/long", "b"]), (["c"], ["c/long"])],
)
def test_an_optional_row_runs_only_when_it_is_asked_for(names, chosen):
    rows = [Row(name, None, optional="long" in name) for name in ("a/one", "a/long", "b", "c/long")]
    assert [row.name for row in select(rows, names)] == chosen
    with pytest.raises(ValueError, match="a/two"):
        select(rows, [*names, "a/two"])


def test_only_the_whole_edited_function_counts_as_an_edit():
    source, old, new = edits.EDITS[0]
    edited = source.replace(f"def {old}(", f"def {new}(")
    edits.check(0, f"Here it is:\n```python\n{edited}```")
    for wrong in (source, edited.rpartition("    return")[0], edited.replace("<=", "<"), "I cannot."):
        with pytest.raises(AssertionError):
            edits.check(0, wrong)
