from baton_agent.node.output import LINE_CHARACTERS, LOG_BYTES, TAIL_LINES, Output


def test_a_flood_of_output_takes_bounded_room_and_its_end_is_kept(tmp_path):
    output = Output(tmp_path / "worker.log")
    for number in range(2000):
        output.write(b"%d %s\n" % (number, b"x" * 10_000))
    output.write(b"".join(b"line %d\n" % number for number in range(100)))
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
