"""Whatever the provider and the operator do, nothing goes on billing, and nothing is destroyed before its logs."""

import errno
import json
import os
import random
import signal

import pytest

from baton_agent.cli import rent
from baton_agent.durable import DRAFT_PREFIX
from baton_agent.errors import BatonError
from baton_agent.rental import ledger
from baton_agent.rental.fleet import StillBilling
from baton_agent.rental.ledger import Busy, Ledger, Phase
from baton_agent.state.contents import purge
from tests.agent.rental.provider import AFTER_TAKING_EFFECT, BAD_GATEWAY, Fault, offer

NO = Fault(200, {"success": False, "error": "invalid_args", "msg": "host \x1b[31msays\nno"})


def kinds(provider, *wanted):
    return [kind for kind, _ in provider.calls if kind in wanted]


def test_machines_on_a_late_page_are_found_costed_and_destroyed_and_strangers_are_left(operator, provider, clock):
    provider.add_strangers([None, "baton", f"baton-{'c' * 16}-{'0' * 16}", *map(str, range(50))])
    recorded = []
    provider.before["create"] = lambda: recorded.append(operator.record[-1].label)
    operator.up("--count", 2)
    first, second = provider.ours
    assert {first.order["label"], second.order["label"]} == set(recorded)
    assert [each.offer["id"] for each in provider.ours] == [1, 2]
    assert first.order["cancel_unavail"]
    assert "secret1_" in first.settings
    assert "secret2_" in second.settings
    assert list(operator.home.tickets.values()) == [3600, 3600]

    clock.sleep(3600)
    shown = json.loads(operator.run("list", "--json"))
    assert [(each["state"], each["node"]) for each in shown] == [("running", "alive")] * 2
    assert [each["cost"] for each in shown] == pytest.approx([0.22, 0.23], rel=0.02)
    with pytest.raises(BatonError, match="No rented machine is named 1000"):
        operator.run("down", first.name, 1000)
    operator.run("down", first.name.upper())
    assert provider.ours == [second]
    operator.run("down")
    assert len(provider.instances) == 53
    assert not operator.home.tickets
    assert kinds(provider, "logs", "destroy") == ["logs", "destroy"] * 2
    assert operator.saved(second)["container.log"] == f"container log of {second.id}\n"
    assert operator.saved(second)["collected.jsonl"] == f"events of {second.name}\n"
    clock.sleep(3600)
    assert "About $0.46 so far" in operator.run("list")


@pytest.mark.parametrize(
    "fault", [AFTER_TAKING_EFFECT, Fault(None, takes_effect=True), Fault(200, "<html>", takes_effect=True)]
)
def test_a_create_with_an_unclear_answer_is_looked_up_and_never_sent_again(operator, provider, fault):
    provider.faults["create"], provider.lags_s = [fault], [30]
    operator.up()
    assert kinds(provider, "create") == ["create"]
    assert [(each.instance, each.phase) for each in operator.record] == [(provider.ours[0].id, Phase.READY)]


@pytest.mark.parametrize("lag_s", [600, 5000])
def test_a_create_that_takes_effect_very_late_is_destroyed_by_a_later_command(operator, provider, clock, lag_s):
    provider.faults["create"], provider.lags_s = [AFTER_TAKING_EFFECT], [lag_s]
    operator.up()
    assert list(operator.home.tickets) == ["ticket-2"]
    clock.sleep(lag_s - 200)
    assert operator.states() == ["unconfirmed"] * (lag_s < 3600) + ["running"]
    clock.sleep(200)
    assert operator.states() == ["destroyed", "running"]
    assert provider.ours == provider.created[1:]


def test_vanished_offers_are_passed_over_but_never_for_dearer_traffic_than_was_agreed(operator, provider):
    provider.vanished = {1, 2, 3}
    operator.up("--replacements", 0)
    assert [each.offer["id"] for each in provider.ours] == [4]
    assert list(operator.home.tickets) == ["ticket-4"]
    provider.offers = [offer(1, 0.1), offer(2, 0.1), offer(20, 0.1, inet_down_cost=1)]
    with pytest.raises(BatonError, match="No offer is left"):
        operator.up("--replacements", 0)
    assert len(provider.ours) == 1  # what an earlier `up` rented stays


@pytest.mark.parametrize("fate", ["exited", "offline", "unknown", "loading", "stopped"])
def test_a_machine_that_does_not_start_is_replaced_on_another_host_after_its_logs_are_saved(operator, provider, fate):
    provider.fates, provider.offers[1]["machine_id"] = [fate], 1
    operator.up("--patience", 0.5)
    failed, replacement = provider.created
    assert (provider.ours, replacement.offer["id"], provider.most_at_once) == ([replacement], 3, 1)
    assert operator.saved(failed)["host.log"] == f"host log of {failed.id}\n"
    assert fate in operator.saved(failed)["notes.txt"]
    assert len({each.deadline_s for each in operator.record}) == 1


def test_a_create_that_says_it_failed_but_names_an_instance_is_not_left_billing(operator, provider):
    provider.fates, provider.lags_s = ["stopped"], [20]
    with pytest.raises(BatonError, match="one more than --replacements 0"):
        operator.up("--replacements", 0, "--patience", 0.5)
    assert (len(provider.created), provider.ours) == (1, [])


def test_after_too_many_failures_even_the_machines_that_joined_are_destroyed(operator, provider):
    provider.fates, provider.faults["create"] = ["running", "exited", "exited"], [NO]
    with pytest.raises(BatonError, match=r"it is exited .* one more than --replacements 2"):
        operator.up("--count", 2, "--replacements", 2)
    assert (len(provider.created), provider.ours, operator.home.tickets) == (3, [], {})
    assert all("container.log" in operator.saved(each) for each in provider.created)


def test_a_short_outage_of_the_provider_costs_no_machine(operator, provider):
    provider.faults["list"] = [BAD_GATEWAY] * 12
    operator.up()
    assert "Trying again" in operator.said
    assert provider.ours == provider.created != []


def test_an_account_without_credit_ends_it_at_once(operator, provider):
    provider.faults["create"] = [None, Fault(400, {"success": False, "error": "insufficient_credit"})]
    with pytest.raises(BatonError, match="Add credit"):
        operator.up("--count", 3)
    assert (len(provider.created), provider.ours, operator.home.tickets) == (1, [], {})


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_a_create_destroys_it_and_more_signals_stop_nothing(operator, provider, monkeypatch, number):
    before = signal.signal(number, signal.default_int_handler)  # this process may have been told to ignore it
    provider.before = dict.fromkeys(["create", "logs", "destroy"], lambda: os.kill(os.getpid(), number))
    provider.faults["create"], provider.lags_s = [AFTER_TAKING_EFFECT], [20]

    def say(text):
        if number == signal.SIGHUP and provider.created:
            raise OSError(errno.EIO, "The terminal has gone")

    monkeypatch.setattr(rent, "say", say)
    try:
        with pytest.raises(BatonError, match=f"Interrupted by {number.name}"):
            operator.up("--count", 3)
    finally:
        signal.signal(number, before)
    (rental,) = provider.created
    assert (provider.ours, operator.home.tickets) == ([], {})
    assert "container.log" in operator.saved(rental)


@pytest.mark.parametrize("fault", [BAD_GATEWAY, NO, Fault(200, {"success": True})])
def test_a_destroy_that_fails_is_loud_and_the_next_command_tries_again(operator, provider, fault):
    operator.up()
    provider.broken["destroy"] = fault
    for command in ("down", "list"):
        with pytest.raises(StillBilling, match=f"MAY STILL BE BILLING:\n.*instance {provider.ours[0].id}"):
            operator.run(command)
    assert "destroying" in operator.printed
    with pytest.raises(StillBilling):
        operator.up()
    assert len(provider.created) == 1
    provider.broken.clear()
    operator.run("offers")
    assert not provider.ours


def test_machines_are_destroyed_even_when_the_listing_the_node_and_the_disk_all_fail(operator, provider, monkeypatch):
    def fill_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as faults:
        faults.setattr(ledger, "replace_file", fill_disk)
        with pytest.raises(OSError, match="No space"):
            operator.up()
        assert not provider.created
    operator.home.tickets.clear()
    with monkeypatch.context() as faults:
        provider.before["list"] = lambda: faults.setattr(ledger, "replace_file", fill_disk)
        provider.before["create"] = lambda: setattr(operator.home, "is_up", False)
        provider.broken["list"] = Fault(200, {"success": True})
        with pytest.raises(BatonError, match=r"no list of instances(.|\n)*MAY STILL BE BILLING"):
            operator.up("--count", 2)
    assert (len(provider.created), provider.ours) == (2, [])
    assert "not yet revoked" in operator.said
    provider.before, provider.broken, operator.home.is_up = {}, {}, True
    operator.run("down")
    assert (operator.states(), operator.home.tickets) == (["destroyed"] * 2, {})


def test_a_running_node_whose_journal_was_not_saved_is_kept_until_that_is_forced(operator, provider):
    operator.up("--count", 2)
    kept, dead = provider.ours
    operator.home.has_journals, dead.fate = False, "offline"
    with pytest.raises(StillBilling, match="Its journal could not be saved"):
        operator.run("down")
    assert f"{kept.name}: could not save all of journal.jsonl, node.log, collected.jsonl." in operator.said
    assert (operator.states(), len(operator.home.tickets)) == (["running", "destroyed"], 1)
    provider.broken["result"] = Fault(403)
    operator.run("down", "--force")
    assert not provider.ours
    assert "container.log was not saved: The host did not send" in operator.saved(kept)["notes.txt"]


def test_after_the_deadline_a_survivor_is_destroyed_and_one_that_went_is_revoked(operator, provider, clock):
    operator.up("--count", 2)
    del provider.instances[provider.ours[0].id]
    clock.sleep(10 * 3600)
    shown = json.loads(operator.run("list", "--json"))
    assert [each["reason"] for each in shown] == ["its deadline came", "it outlived its deadline"]
    assert [each["cost"] for each in shown] == pytest.approx([2 * 0.22, 10 * 0.23], rel=0.01)
    assert (provider.ours, operator.home.tickets) == ([], {})


def test_a_machine_that_is_relabelled_or_under_another_key_is_neither_touched_nor_forgotten(operator, provider):
    operator.up("--count", 2)
    relabelled, elsewhere = provider.ours
    relabelled.order["label"] = "mine now"
    del provider.instances[elsewhere.id]
    with (record := Ledger(operator.state / "rentals")).locked():
        record.amend(elsewhere.order["label"], account="another")
    with pytest.raises(StillBilling, match=r"label was changed.*\n.*another VAST_API_KEY"):
        operator.run("down")
    assert not kinds(provider, "destroy")
    provider.instances[elsewhere.id] = elsewhere
    del provider.instances[relabelled.id]
    assert (operator.states(), provider.ours) == (["destroyed"] * 2, [])


def test_a_machine_that_this_key_cannot_see_is_given_up_after_its_deadline_but_not_silently(operator, provider, clock):
    operator.up()
    rental = provider.instances.pop(provider.ours[0].id)
    with (record := Ledger(operator.state / "rentals")).locked():
        record.amend(rental.order["label"], account="another")
    clock.sleep(3 * 3600)
    operator.run("down")
    assert f"Check in vast.ai's console that {rental.order['label']} is gone" in operator.said


def test_two_commands_never_change_the_record_at_once_and_a_bad_record_stops_all(operator, provider):
    operator.up()
    with Ledger(operator.state / "rentals").locked():
        for command in (operator.up, lambda: operator.run("down")):
            with pytest.raises(Busy):
                command()
        assert operator.states() == ["running"]
    for text, words in {"{": "is damaged", '{"format": 2}': "is in format 2"}.items():
        (operator.state / "rentals/record.json").write_text(text)
        with pytest.raises(BatonError, match=words):
            operator.up()
    assert len(provider.created) == 1


def test_the_next_up_keeps_what_a_killed_one_got_into_the_cluster_and_destroys_the_rest(operator, provider):
    operator.up("--count", 2)
    joined, stuck = provider.ours
    stuck.fate = "loading"
    with (record := Ledger(operator.state / "rentals")).locked():
        for label in record.machines:
            record.amend(label, phase=Phase.STARTING)
    operator.home.is_up = False
    with pytest.raises(BatonError, match="No node is running"):
        operator.up()
    assert provider.ours == [joined, stuck]
    operator.home.is_up = True
    operator.up()
    assert provider.ours == [joined, provider.created[2]]


def test_a_purge_is_refused_while_a_machine_may_bill_and_then_leaves_only_what_is_not_batons(operator, provider):
    operator.up()
    rentals = operator.state / "rentals"
    for name in ("known-hosts", f"{DRAFT_PREFIX}x", "bill.pdf"):
        (rentals / name).touch()
    before = set(operator.state.rglob("*"))
    record = (rentals / "record.json").read_text()
    for text, words in {"{": "cannot read", record: provider.ours[0].order["label"]}.items():
        (rentals / "record.json").write_text(text)
        with pytest.raises(BatonError, match=f"may still be billing .*{words}"):
            purge(operator.state)
    assert set(operator.state.rglob("*")) == before
    operator.run("down")
    assert purge(operator.state) == [rentals]
    assert list(rentals.iterdir()) == [rentals / "bill.pdf"]


@pytest.mark.parametrize("seed", range(8))
def test_under_random_faults_up_leaves_all_or_none_and_down_leaves_none(operator, provider, clock, seed):
    draw = random.Random(seed)
    faults = [None] * 8 + [BAD_GATEWAY, AFTER_TAKING_EFFECT, Fault(None, takes_effect=True), Fault(429)]
    provider.faults |= {kind: draw.choices(faults, k=12) for kind in ("list", "show", "destroy")}
    provider.faults["logs"] = draw.choices(faults, k=4)  # too few to exhaust any one of the threads that ask
    provider.faults["create"] = draw.choices([*faults[5:], NO], k=8)
    provider.fates = draw.choices(["running", "running", "exited", "loading"], k=8)
    provider.lags_s = draw.choices([0, 0, 0, 20, 200], k=8)
    provider.vanished = set(draw.sample(range(1, 11), 2))
    wanted = 2
    try:
        operator.up("--count", wanted, "--patience", 0.5, "--replacements", 2)
    except BatonError:
        wanted = 0
    clock.sleep(200)
    operator.run("list")
    assert len(provider.ours) == len(operator.home.tickets) == wanted
    assert len({each.order["label"] for each in provider.created}) == len(provider.created)
    operator.run("down")
    assert (provider.ours, operator.home.tickets) == ([], {})
    for rental in provider.created:
        assert provider.calls.index(("logs", rental.id)) < provider.calls.index(("destroy", rental.id))
