import random
import shutil

import pytest

from baton_agent.diagnostics.events import Heartbeat
from baton_agent.diagnostics.query import Query, advance, place
from baton_agent.diagnostics.shelf import Limits, Shelf
from baton_agent.errors import BatonError
from tests.agent.diagnostics.records import line
from tests.killing import small_disk

ROOMY = Limits(150_000, 1000)


def held(shelf, after=None, **query):
    return list(shelf.read(after or {}, Query(**query))[1])


def marks_of(lines):
    marks = {}
    for each in lines:
        advance(marks, *place(each))
    return marks


@pytest.mark.parametrize("seed", range(5))
def test_repeats_restarts_and_crashes_leave_each_line_once_and_readable_from_any_point(tmp_path, seed):
    chance = random.Random(seed)
    texts = ["", "猫\u2028\r\n", '"process":"0","sequence":9,', "x" * 3000, "y" * 70_000]
    lines = [line(n, p, text=chance.choices(texts, (9, 9, 9, 9, 1))[0]) for p in range(4) for n in range(1, 60)]
    shelf, sent = Shelf(tmp_path, ROOMY), 0
    while sent < len(lines):
        end = sent + chance.randrange(1, 12)
        shelf.append(lines[chance.randint(max(0, sent - 70), sent) : end])
        if chance.random() < 0.3:  # the power fails, and takes any amount of the last file
            last = shelf.files()[-1]
            size = last.stat().st_size
            with last.open("r+b") as file:
                file.truncate(chance.choice([0, 5, size - 1, size, chance.randrange(size)]))
            shelf = Shelf(tmp_path, ROOMY)
        sent = len(held(shelf))
        assert shelf.marks() == marks_of(lines[:sent])
    assert held(shelf) == lines and len(shelf.files()) > 2
    for cut in chance.sample(range(len(lines) + 1), 10):
        assert held(shelf, marks_of(lines[:cut])) == lines[cut:]
        assert held(shelf, marks_of(lines[:cut]), latest=7) == lines[cut:][-7:]


def test_the_oldest_files_go_and_what_they_held_is_still_not_taken_again(tmp_path):
    lines = [line(n, p) for p in range(10) for n in range(1, 30)]
    shelf = Shelf(tmp_path, limits := Limits(2000, 3))
    for each in lines:
        shelf.append([each])
    kept = held(shelf)
    assert kept == lines[-len(kept) :] and 4000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 7000
    assert Shelf(tmp_path, limits).append(lines) == 0


def test_the_latest_of_a_kind_are_found_behind_any_number_of_others(tmp_path):
    shelf = Shelf(tmp_path, Limits(2000, 1000))
    for n in range(1, 200):
        shelf.append([line(n, event=None if n < 5 else Heartbeat(2.0, 0.0))])
    assert held(shelf, kinds=("log",), latest=2) == [line(3), line(4)]
    assert held(shelf, without=("heartbeat",)) == [line(n) for n in range(1, 5)]


def test_a_full_disk_leaves_no_part_of_a_batch(tmp_path):
    with small_disk(tmp_path / "disk", 1 << 20) as leave:
        shelf = Shelf(tmp_path / "disk/journal", ROOMY)
        shelf.append([line(1)])
        leave(4096)
        batch = [line(n, text="x" * 3000) for n in range(2, 9)]
        with pytest.raises(OSError, match="No space"):
            shelf.append(batch)
        assert held(Shelf(shelf.folder, ROOMY)) == [line(1)]
        leave(1 << 20)
        shelf.append(batch)
        assert held(shelf) == [line(1), *batch]


def test_it_goes_on_when_its_files_are_deleted_to_make_room(tmp_path):
    shelf = Shelf(tmp_path / "journal", ROOMY)
    shelf.append([line(1)])
    shutil.rmtree(shelf.folder)
    with pytest.raises(FileNotFoundError):
        shelf.append([line(2)])
    shelf.append([line(2)])
    assert held(Shelf(shelf.folder, ROOMY)) == [line(2)]


def test_another_format_is_named_and_left_alone(tmp_path):
    (file := tmp_path / "0000000001.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(BatonError, match="not in format 1"):
        Shelf(tmp_path, ROOMY).append([line(1)])
    assert file.read_text() == '{"format": 2}\n'
