import itertools
import random

from nacl.public import PrivateKey

from baton_agent.mesh import notices
from baton_agent.mesh.channel import Channel, Seen
from baton_agent.mesh.handshake import CONTEST_S, Adopt, Answer, Expel, Handshake
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import Hello, Unknown


def hello(run, echo, place=b"here", uptime_s=1.0):
    fixed = {"protocol": 1, "clock_s": 0, "roster_rank": ((1, 1, "a"), 1), "challenge": b"theirs", "asks": False}
    return Hello(boot=run * 32, place=place, uptime_s=uptime_s, echo=echo, **fixed)


def settled():
    counter = itertools.count()
    handshake = Handshake(lambda: b"%d" % next(counter))
    first = hello(b"a", handshake.challenge)
    assert handshake.hear(first, 0) == [Adopt(first)]
    return handshake, first


def test_a_restart_in_the_same_folder_is_adopted_at_once_and_a_replay_does_not_undo_it():
    handshake, first = settled()
    second = hello(b"b", handshake.challenge)
    assert handshake.hear(second, 1) == [Adopt(second)]
    assert handshake.hear(first, 2) == []
    assert handshake.is_current(second.boot)


def test_a_run_from_elsewhere_is_adopted_only_when_the_old_one_stays_silent():
    handshake, first = settled()
    assert handshake.hear(hello(b"b", handshake.challenge, b"there"), 10) == [Answer(b"", asks=True)]
    rebooted = hello(b"b", handshake.challenge, b"there")
    assert handshake.hear(rebooted, 10) + handshake.hear(first, 11) + handshake.tick(9 + CONTEST_S) == []
    assert handshake.tick(10 + CONTEST_S) == [Adopt(rebooted)]


def test_of_two_live_runs_the_younger_is_the_copy_even_if_it_was_met_first():
    handshake, _ = settled()
    handshake.hear(hello(b"b", handshake.challenge, b"there", 900), 1)
    original = hello(b"b", handshake.challenge, b"there", 900)
    handshake.hear(original, 1)
    assert handshake.hear(hello(b"a", handshake.challenge), 1) == [Expel(b"a" * 32), Adopt(original)]


def test_a_number_is_new_once_only():
    generator, seen, passed = random.Random(0), Seen(), set()
    for highest in range(0, 3 * Seen.SPAN, 7):
        number = max(0, highest - generator.choice([0, 1, 7, 700]))
        assert seen.add(number) == (number not in passed)
        passed.add(number)
    assert not seen.add(max(passed) - Seen.SPAN)
    assert seen.add(1 << 63)


def test_a_packet_opens_once_unchanged_and_only_for_the_run_it_was_sent_to():
    a, b = Key.generate(), Key.generate()
    a_boot, b_boot = PrivateKey.generate(), PrivateKey.generate()
    sender = Channel(a, a_boot, b.public, bytes(b_boot.public_key))
    receiver = Channel(b, b_boot, a.public, bytes(a_boot.public_key))
    restarted = Channel(b, PrivateKey.generate(), a.public, bytes(a_boot.public_key))
    packet = sender.seal(b"secret")
    for index in range(len(packet)):
        assert receiver.unseal(packet[:index]) is None
        assert receiver.unseal(packet[:index] + bytes([packet[index] ^ 1]) + packet[index + 1 :]) is None
    assert sender.unseal(packet) is restarted.unseal(packet) is None
    assert [receiver.unseal(packet), receiver.unseal(packet)] == [b"secret", None]


def test_a_notice_cannot_be_bounced_back_or_opened_by_another():
    a, b = Key.generate(), Key.generate()
    packet = notices.seal(Unknown(), a, b.public)
    assert notices.unseal(packet, b) == (a.public, Unknown())
    assert notices.unseal(packet, Key.generate()) is None
    assert notices.unseal(packet.replace(a.public, b.public), a) is None
    assert not any(notices.unseal(packet[:size], b) for size in range(len(packet)))
