"""The stream protocol on a simulated path."""

import heapq
import itertools
import random

import pytest

from baton_agent.mesh import flow as protocol
from baton_agent.mesh import frames
from baton_agent.mesh.flow import BUFFER_BYTES, CLOSED, SILENCE_S, Flow
from baton_agent.mesh.frames import Chunk, Gone, Part, Reset
from baton_agent.mesh.window import Window


class Path:
    """Two flows, and frames on their way between them as bytes."""

    def __init__(self, seed=0, *, loss=0.0, copies=0.0, delay_s=0.01, jitter_s=0.0, bytes_per_s=1e9, stripes=3):
        self.random = random.Random(seed)
        self.loss, self.copies, self.delay_s, self.jitter_s = loss, copies, delay_s, jitter_s
        self.bytes_per_s = bytes_per_s
        self.windows = [Window(16 << 10), Window(16 << 10)]
        self.ends = [Flow(window, stripes, 0.0) for window in self.windows]
        self.reading = [True, True]
        self.read = [[], []]
        self.now_s = 0.0
        self.busy_until_s = [0.0, 0.0]
        self.chunks_sent = 0
        self._travelling = []
        self._order = itertools.count()

    def run(self, seconds, until=lambda: False):
        end_s = self.now_s + seconds
        while self.now_s < end_s and not until():
            for side, flow in enumerate(self.ends):
                while self.reading[side] and flow.receiver.messages:
                    self.read[side].append(flow.receiver.read())
                for frame in flow.poll(self.now_s):
                    self._send(side, frame)
            deadlines = [flow.deadline_s for flow in self.ends if not flow.is_finished]
            self.now_s = min(end_s, *deadlines, self._travelling[0][0] if self._travelling else end_s)
            if self._travelling and self._travelling[0][0] <= self.now_s:
                _, _, side, data = heapq.heappop(self._travelling)
                self._arrive(side, frames.decode(memoryview(data)))

    def finish(self):
        self.run(600, until=lambda: all(flow.is_finished for flow in self.ends))

    def _arrive(self, side, frame):
        forgotten = self.ends[side].is_finished
        if not forgotten:
            self.ends[side].receive(frame, self.now_s)
        if isinstance(frame, Reset) or (forgotten and not isinstance(frame, Gone)):
            self._send(side, Gone())

    def _send(self, side, frame):
        data = frames.encode(b"", frame)
        self.chunks_sent += isinstance(frame, Chunk)
        self.busy_until_s[side] = max(self.busy_until_s[side], self.now_s) + len(data) / self.bytes_per_s
        for _ in range(1 + (self.random.random() < self.copies)):
            if self.random.random() >= self.loss:
                arrival_s = self.busy_until_s[side] + self.delay_s + self.random.random() * self.jitter_s
                heapq.heappush(self._travelling, (arrival_s, next(self._order), 1 - side, data))


def rough_path(seed):
    choose = random.Random(seed).choice
    return Path(
        seed,
        loss=choose([0, 0.05, 0.3]),
        copies=choose([0, 0.3]),
        jitter_s=choose([0, 0.05, 3]),
        stripes=choose([1, 2, 3]),
    )


def write_some(path, side):
    messages = [path.random.randbytes(path.random.choice([0, 1, 900, 8192, 70_000])) for _ in range(8)]
    for message in messages:
        path.ends[side].sender.write(message)
    return messages


def test_messages_arrive_whole_once_and_in_order_under_loss_copies_and_reordering():
    for seed in range(120):
        path = rough_path(seed)
        sent = [write_some(path, 0), write_some(path, 1)]
        for flow in path.ends:
            flow.sender.end()
        path.run(600, until=lambda: path.ends[0].receiver.ended)  # noqa: B023
        path.ends[0].close()
        path.finish()
        assert path.read == sent[::-1], seed
        for flow, window in zip(path.ends, path.windows, strict=True):
            assert (flow.failure, flow.receiver.ended, flow.sender.has_delivered) == (CLOSED, True, True), seed
            assert flow.is_finished and window.flying_bytes == 0, seed


def test_an_abort_brings_its_reason_and_never_passes_for_an_end_or_a_delivery():
    for seed in range(120):
        path = rough_path(seed)
        sent = write_some(path, 0)
        path.run(path.random.random() * 0.2)
        side = seed % 2
        path.ends[side].abort("out of memory")
        path.finish()
        path.run(1)
        assert (path.ends[1 - side].failure, path.ends[1 - side].failed_there) == ("out of memory", True), seed
        assert path.read[1] == sent[: len(path.read[1])] and not path.ends[1].receiver.ended, seed
        assert path.read[1] == sent or not path.ends[0].sender.has_delivered, seed
        assert path.windows[0].flying_bytes == 0, seed


def test_a_reader_that_pauses_holds_the_sender_back_without_ending_the_stream():
    path = Path(loss=0.1)
    path.reading[1] = False
    for _ in range(30):
        path.ends[0].sender.write(bytes(1 << 20))
    path.run(3 * SILENCE_S)
    assert 0 < sum(len(message) for message, _ in path.ends[1].receiver.messages) <= BUFFER_BYTES + (1 << 20)
    path.reading[1] = True
    path.run(120)
    assert len(path.read[1]) == 30


def test_a_message_larger_than_the_buffer_passes():
    path = Path()
    path.ends[0].sender.write(bytes(2 * BUFFER_BYTES))
    path.run(5)
    assert path.read[1] == [bytes(2 * BUFFER_BYTES)]


def test_a_sender_that_ignores_the_limits_is_cut_off(monkeypatch):
    unread = Flow(Window(1), 1, 0.0)
    for sequence in range(200):
        unread.receive(Chunk(sequence, 0.0, Part.LAST, bytes(60_000)), 0.0)
    monkeypatch.setattr(protocol, "LARGEST_MESSAGE_BYTES", 100_000)
    endless = Flow(Window(1), 1, 0.0)
    for sequence in range(2):
        endless.receive(Chunk(sequence, 0.0, Part.MORE, bytes(60_000)), 0.0)
    assert unread.failure == endless.failure == "more was sent than the stream allows"


def test_a_stream_outlasts_an_outage_and_fails_only_after_a_long_silence():
    path = Path(loss=1.0)
    sent = write_some(path, 0)
    path.run(SILENCE_S - 10)
    path.loss = 0
    path.run(3)
    assert path.read[1] == sent
    path.loss = 1
    path.run(SILENCE_S + 1)
    assert [flow.failure for flow in path.ends] == ["nothing was heard for 120 s"] * 2


def fill(path, seconds):
    """The share of the path that bulk uses, and the longest queue that it builds, once it has settled."""
    message, queues_s = bytes(50_000), []

    def keep_busy():
        while path.ends[0].sender.backlog_bytes < 1 << 20:
            path.ends[0].sender.write(message)
        path.read[1][:] = [b""] * len(path.read[1])
        queues_s.append(path.busy_until_s[0] - path.now_s)

    path.run(max(8, 40 * path.delay_s), keep_busy)
    path.read[1].clear()
    queues_s.clear()
    path.run(seconds, keep_busy)
    return len(path.read[1]) * len(message) / seconds / path.bytes_per_s, max(queues_s)


@pytest.mark.parametrize(("megabits", "trip_s", "seconds"), [(100, 0.2, 2), (2, 0.2, 30), (2, 0.002, 30), (20, 0.6, 5)])
def test_bulk_fills_a_path_and_keeps_its_queue_short(megabits, trip_s, seconds):
    path = Path(delay_s=trip_s / 2, bytes_per_s=megabits * 125_000)
    share, queue_s = fill(path, seconds)
    assert share > 0.9 and queue_s < 0.35
    assert path.chunks_sent <= path.ends[0].sender._next + 3, "a path that loses nothing should see next to no copies"


def test_the_window_follows_a_change_of_path():
    path = Path(delay_s=0.001, bytes_per_s=2_500_000)
    fill(path, 1)
    path.delay_s = 0.1
    assert fill(path, 3)[0] > 0.9
