import os

from baton_agent.node.logfiles import ALL_LOGS, LOG_BYTES, WAITING_BYTES, writer
from baton_agent.node.output import LINE_CHARACTERS, TAIL_LINES, Output


def test_a_flood_of_output_takes_bounded_room_and_its_end_is_kept(tmp_path):
    output = Output(tmp_path / "worker.log")
    for number in range(2000):
        output.write(b"%d %s\n" % (number, b"x" * 10_000))
        assert writer.flush(60)
    output.write(b"".join(b"line %d\n" % number for number in range(100)))
    assert writer.flush(60)
    assert sum(log.stat().st_size for log in tmp_path.iterdir()) < 2.1 * LOG_BYTES
    assert (tmp_path / "worker.log").read_bytes().endswith(b"line 99\n")
    assert output.last_lines() == [f"line {number}" for number in range(100 - TAIL_LINES, 100)]


def test_last_lines_are_text_whatever_was_written_and_however_it_was_cut(tmp_path):
    output = Output(tmp_path / "worker.log")
    for byte in "猫\n\n".encode() + b"\xff\r\n" + b"y" * 1000:
        output.write(bytes([byte]))
    assert output.last_lines() == ["猫", "\ufffd", "y" * LINE_CHARACTERS]


def test_last_lines_survive_a_full_disk(tmp_path):
    (tmp_path / "worker.log").symlink_to("/dev/full")
    output = Output(tmp_path / "worker.log")
    output.write(b"the cause\n")
    output.note("it ended")
    assert output.last_lines() == ["the cause"]


def test_a_disk_that_hangs_costs_a_bounded_part_of_the_log_and_stalls_nobody(tmp_path):
    os.mkfifo(log := tmp_path / "worker.log")  # opening it waits for a reader
    output, line = Output(log), b"x" * 1023 + b"\n"
    assert writer.flush(60)
    output.write(b"first\n")
    for _ in range(WAITING_BYTES // len(line) + 9):
        output.write(line)
    assert output.last_lines()[-1].startswith("xxx") and not writer.flush(0)
    hung = log.rename(tmp_path / "hung")
    with os.fdopen(os.open(hung, os.O_RDWR), "rb"):
        assert writer.flush(60)
    output.write(b"last\n")
    assert writer.flush(60)
    written = b"".join(path.read_bytes() for path in sorted(tmp_path.glob("worker.log*"), reverse=True))
    assert written.endswith(b"--- 10,240 bytes are missing here, since the disk did not keep up.\nlast\n")


def test_the_logs_of_slices_that_are_long_gone_make_way_and_other_files_stay(tmp_path):
    (tmp_path / "notes.log").touch()
    for number in range(ALL_LOGS.count + 20):
        (log := tmp_path / f"model{number}.layers-0-3.log").write_text("old")
        os.utime(log, (number, number))
    Output(tmp_path / "new.layers-0-3.log").note("It started.")
    assert writer.flush(60)
    kept = {path.name.split(".")[0] for path in tmp_path.iterdir()}
    assert kept == {"notes", "new", *(f"model{number}" for number in range(21, ALL_LOGS.count + 20))}
