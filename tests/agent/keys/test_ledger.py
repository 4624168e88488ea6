import functools
from random import Random

import pytest

from baton_agent.errors import BatonError
from baton_agent.keys.keyring import Knowledge
from baton_agent.keys.ledger import Key, Ledger
from baton_agent.keys.limits import MAX_KEYS


@pytest.mark.parametrize("seed", range(20))
def test_members_agree_and_forget_no_revocation_whatever_they_missed_and_whichever_backups_return(seed):
    random, first = Random(seed), Knowledge(ledger=Ledger()).with_cluster_key("first", 0)
    members, backups, made = [first] * 3, [first], set()
    for step in range(40):
        index, name, now_ns = random.randrange(3), random.choice("abc"), random.randrange(100)
        known = members[index]
        has_name = any(key.name == name for key in known.ledger.named.values())
        match random.randrange(6):
            case 0 | 1 if has_name:
                known = known.but(ledger=known.ledger.without(name))
            case 0 | 1:
                known = known.but(ledger=known.ledger.with_key(name, f"digest {step}", 1, now_ns))
                made.add(f"digest {step}")
            case 2:
                known = known.merged(known.with_cluster_key(f"secret {step}", now_ns))
                assert known.cluster_key == f"secret {step}"
            case 3:
                known = random.choice(backups)
            case _:
                known = known.merged(random.choice(members))
        members[index] = known
        backups.append(known)

    outcomes = [functools.reduce(Knowledge.merged, random.sample(backups, len(backups))) for _ in range(3)]
    assert len({each.ledger.encode() for each in outcomes}) == 1
    ledger, revoked = outcomes[0].ledger, {digest for each in backups for digest in each.ledger.revoked}
    assert {digest for digest in {*ledger.keys, *revoked} if ledger.accepted(digest)} == {
        *(made - revoked),
        ledger.cluster_digest,
    }
    assert ledger.cluster_digest not in {None, *revoked}


def test_a_new_key_with_an_old_name_has_a_new_id():
    before = Ledger().with_key("ada", "old", 1, 0)
    after = before.without("ADA").with_key("ada", "new", 1, 0)
    assert after.revoked_ids == {before.accepted("old").id} != {after.accepted("new").id}


def test_a_name_that_two_members_gave_at_once_is_revoked_whole():
    both = Ledger().with_key("ada", "one", 1, 0).merged(Ledger().with_key("Ada", "two", 1, 0))
    assert (len(both.named), both.without("ada").keys) == (2, {})


@pytest.mark.parametrize("name", ["", "a b", "-a", "é", "a\n", "a" * 64, "\x1b[2J"])
def test_a_name_is_one_plain_word(name):
    with pytest.raises(BatonError, match="cannot be a key's name"):
        Ledger().with_key(name, "digest", 1, 0)


def test_a_name_is_taken_in_any_letter_case():
    with pytest.raises(BatonError, match="A key named ADA exists"):
        Ledger().with_key("ada", "one", 1, 0).with_key("ADA", "two", 1, 0)


def test_the_limit_on_keys_counts_only_those_that_work():
    full = Ledger(keys={str(n): Key(id=str(n), name=f"k{n}", created_ns=n, max_in_flight=1) for n in range(MAX_KEYS)})
    with pytest.raises(BatonError, match="1,000 named keys, which is its limit"):
        full.with_key("more", "digest", 1, 0)
    assert full.without("k0").with_key("more", "digest", 1, 0).accepted("digest")
