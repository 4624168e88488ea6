from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from baton_agent.api.routing import Prefixes, Replica, Traffic
from baton_contract.worker_pb2 import Conversation, GenerateRequest, Message, TokenIds

REPLICAS = [Replica(f"m#{number}", f"p{number}", parallel=8) for number in range(3)]
SYSTEM = "Follow the house rules. " * 200


def chat(*texts, key="k", adapter=""):
    messages = [Message(role="user", content=text) for text in texts]
    return Prefixes.of(GenerateRequest(conversation=Conversation(messages=messages), cache_scope=key), adapter)


def send(traffic, prefixes, replicas=REPLICAS):
    """It stays in flight."""
    chosen = traffic.choose(replicas, prefixes)
    traffic.loads[chosen.placement] += 1
    return chosen


def test_members_agree_on_a_conversations_home_in_whatever_order_they_list_the_replicas():
    homes = Counter()
    for number in range(90):
        first = Traffic().choose(REPLICAS, chat(f"Question {number}"))
        assert Traffic().choose(REPLICAS[::-1], chat(f"Question {number}", "An answer", "More?")) == first
        homes[first] += 1
    assert min(homes[each] for each in REPLICAS) > 15


def test_a_replicas_loss_moves_only_its_own_conversations():
    for number in range(60):
        before, after = (Traffic().choose(each, chat(str(number))) for each in (REPLICAS, REPLICAS[:2]))
        assert before in (after, REPLICAS[2])


def test_no_prefix_is_shared_across_keys_or_adapters():
    marks = [chat(SYSTEM, **other).marks.keys() for other in ({}, {"key": "other"}, {"adapter": "x"})]
    assert len(set().union(*marks)) == 3 * len(marks[0])


@pytest.mark.parametrize("seed", range(5))
def test_prompts_with_nothing_cached_go_to_the_least_busy(seed):
    random, traffic = Random(seed), Traffic()
    for _ in range(60):
        least = min(traffic.loads[each.placement] for each in REPLICAS)
        chosen = send(traffic, chat("Be brief.", random.randbytes(random.randint(1, 2000)).hex()))
        assert traffic.loads[chosen.placement] == least + 1
        traffic.loads -= Counter([random.choice(REPLICAS).placement] * random.randint(0, 1))


def test_a_shared_system_prompt_stays_at_home_until_that_is_much_busier_and_then_evens_out():
    traffic = Traffic()
    chosen = [send(traffic, chat(SYSTEM, f"Question {number}"), REPLICAS[:2]) for number in range(12)]
    assert chosen[:5] == [chosen[0]] * 5 and chosen[5] != chosen[0]
    assert list(traffic.loads.values()) == [6, 6]


def test_no_request_waits_at_home_while_another_replica_has_a_place():
    traffic, replicas = Traffic(), [replace(each, parallel=4) for each in REPLICAS[:2]]
    home = traffic.choose(replicas, chat(SYSTEM, "One"))
    traffic.loads.update({each.placement: 4 if each == home else 3 for each in replicas})
    assert traffic.choose(replicas, chat(SYSTEM, "Two")) != home


@pytest.mark.parametrize(
    "turns",
    [
        [chat(SYSTEM, "Hello"), chat(SYSTEM, "Hello", "Hello to you", "More?")],
        [Prefixes.of(GenerateRequest(text=SYSTEM + end), "") for end in ("One", "Two")],
        [Prefixes.of(GenerateRequest(token_ids=TokenIds(ids=range(count))), "") for count in (900, 1000)],
    ],
)
def test_a_prompt_that_load_sent_from_home_is_followed_there_until_that_cache_is_lost(turns):
    traffic, home = Traffic(), Traffic().choose(REPLICAS, turns[0])
    traffic.loads[home.placement] = 8
    away = traffic.choose(REPLICAS, turns[0])
    traffic.loads = Counter([away.placement])
    assert traffic.choose(REPLICAS, turns[1]) == away != home
    traffic.forget(away.placement)
    assert traffic.choose(REPLICAS, turns[1]) == home


def test_a_replica_on_a_suspect_node_is_the_last_choice():
    home = Traffic().choose(REPLICAS, chat(SYSTEM, "Hello"))
    replicas = [replace(each, is_suspect=each == home) for each in REPLICAS]
    assert not Traffic().choose(replicas, chat(SYSTEM, "Hello")).is_suspect


def test_the_marks_of_the_largest_prompts_are_few():
    assert len(chat(*["x" * 1000] * 5000).marks) < 100
