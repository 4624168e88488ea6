from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_contract.worker_pb2 import Conversation, Finished, GenerateRequest, Sample
from baton_worker.engine.answer import Answer
from baton_worker.engine.backend import Vocabulary
from baton_worker.engine.chat.formats import Shape
from baton_worker.engine.prompts import Prepared

END, TURN = b"</s>", b"<|turn|>"


@dataclass
class Spellings:
    """Token n is the nth piece."""

    pieces: list
    strips_leading_space: bool = False

    @property
    def vocabulary(self):
        stop_ids = frozenset(token for token, piece in enumerate(self.pieces) if piece == END)
        special = {piece.decode(): token for token, piece in enumerate(self.pieces) if piece == TURN}
        return Vocabulary(len(self.pieces), stop_ids, special, {}, None, self.strips_leading_space)

    def spelling(self, token):
        return self.pieces[token]


def play(pieces, *, strips_leading_space=False, **request):
    answer = Answer(
        GenerateRequest(**request),
        Spellings(pieces, strips_leading_space),
        Prepared([0], Shape(), ""),
        room_tokens=len(pieces),
    )
    events = []
    for token in range(len(pieces)):
        events += answer.take(Sample(token=token))
        if answer.done:
            break
    return [event.delta.text for event in events if event.delta.text], events[-1].finished


@pytest.mark.parametrize(
    ("stop", "pieces", "text"),
    [
        ("END", [b"EN", b"D!", b"x"], ""),
        ("\n", [b"?\n", b"x"], "?"),
        ("END", [b"EN", END], "EN"),
        ("<|turn|>", [b"a<", TURN, b"x"], "a<"),
        ("aab", [b"a", b"a", b"a", b"b", b"x"], "a"),
        ("猫", [b"x", b"\xe7", b"\x8c", b"\xab", b"y"], "x"),
    ],
)
def test_a_stop_string_is_found_across_tokens_and_left_out(stop, pieces, text):
    deltas, finished = play(pieces, stop=[stop])
    assert ("".join(deltas), finished.reason) == (text, Finished.REASON_STOP)


def test_characters_that_arrive_as_bytes_are_streamed_whole():
    assert play([bytes([byte]) for byte in "🙂щ猫".encode()])[0] == ["🙂", "щ", "猫"]


def test_a_limit_inside_a_character_ends_with_a_replacement():
    deltas, finished = play([bytes([byte]) for byte in "щ猫".encode()], max_tokens=3)
    assert (deltas, finished) == (["щ", "\ufffd"], Finished(reason=Finished.REASON_LENGTH, completion_tokens=3))


def test_only_a_reply_loses_the_space_that_sentencepiece_puts_first():
    pieces = [b" Hi", b" you"]
    assert play(pieces, strips_leading_space=True, conversation=Conversation())[0] == ["Hi", " you"]
    assert play(pieces, strips_leading_space=True, text="Say")[0] == [" Hi", " you"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([b"a", b"b", b"ab", b"ba", b"\xd1", b"\x89", b""]), min_size=1, max_size=12),
    st.lists(st.text("abщ", min_size=1, max_size=4), max_size=3),
)
def test_the_stream_is_the_decoded_text_up_to_a_stop_string(pieces, stops):
    deltas, finished = play(pieces, stop=stops)
    decoded = b"".join(pieces[: finished.completion_tokens]).decode(errors="replace")
    cut = min((decoded.index(stop) for stop in stops if stop in decoded), default=None)
    assert "".join(deltas) == decoded[:cut]
    assert (finished.reason == Finished.REASON_STOP) == (cut is not None)
    earlier = b"".join(pieces[: finished.completion_tokens - 1]).decode(errors="replace")
    assert not any(stop in earlier for stop in stops)
