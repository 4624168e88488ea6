import random

import pytest

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.finding import Kind
from tests.agent.diagnostics.report.stories import DAY, HOUR, READY, SEGFAULT, START_S, Story, exited, id_of

MISSING_MODULE = ["Traceback (most recent call last):", "  File x", "ModuleNotFoundError: No module named 'torch'"]
FULL = events.DiskChanged("full", "/var/lib/baton", 0, "No space left on device")


def trio(until_s=200, **options):
    return Story("a", "b", "c").runs("a b c", 0, until_s, **options)


def troubled(reason, state="troubled", deployment="big"):
    return events.DeploymentChanged(deployment, state, reason)


@pytest.mark.parametrize(
    ("end", "kind", "words"),
    [
        (SEGFAULT, Kind.SEGMENTATION_FAULT, "layers 4-7 of big crashed with a segmentation fault"),
        (exited("memory", "SIGKILL"), Kind.OUT_OF_MEMORY, "the kernel killed it"),
        (exited("exited", lines=["MemoryError"]), Kind.OUT_OF_MEMORY, "MemoryError"),
        (exited("exited", lines=MISSING_MODULE, loaded=False), Kind.IMPORT_ERROR, "at load: ModuleNotFoundError"),
        (exited("refused", cause="could not load: ImportError: libx.so"), Kind.IMPORT_ERROR, "ImportError: libx.so"),
        (exited("exited", lines=[*MISSING_MODULE, "KeyError: 3"]), Kind.WORKER_FAILED, "KeyError: 3"),
        (exited("signal", "SIGKILL", "was killed by SIGKILL", MISSING_MODULE), Kind.WORKER_FAILED, "by SIGKILL"),
        (exited("hung", cause="hung and was killed"), Kind.WORKER_FAILED, "hung"),
    ],
)
def test_a_workers_end_is_named_for_what_it_was(end, kind, words):
    told = trio().at(50, "b", end).told()
    assert told.causes == [(kind, "b")]
    assert words in told.first.headline


def test_an_agents_own_traceback_is_a_defect_and_one_that_it_quotes_from_a_worker_is_not():
    own = events.Logged("agent", "error", "\n".join(["It failed.", *MISSING_MODULE]))
    quoted = events.Logged("agent", "error", "\n  ".join(["Its last lines:", *MISSING_MODULE]))
    assert trio().at(5, "a", own).at(5, "b", quoted).told().causes == [(Kind.DEFECT, "a")]


def test_a_job_that_crashes_is_a_fault_unless_a_clients_document_made_it():
    story = trio().at(5, "a", events.JobFailed("extract", "was killed by SIGSEGV"))
    told = story.at(9, "b", events.JobFailed("convert", "exited with status 1")).told()
    assert [told.first.headline, *told.diagnosis.others] == ["The convert job on node b exited with status 1."]


def test_a_crash_that_repeats_is_one_cause_and_all_that_followed_is_told_under_it():
    story = trio()
    for time_s in (50, 52, 55):
        story.at(time_s, "b", SEGFAULT)
    story.at(55.1, "b", events.SliceFailed("big", 4, 8, "Gave up after 3 tries."))
    story.at(56, "a", troubled("Gave up after 3 tries. The worker for layers 4-7 was killed.", "failed"))
    for time_s in (57, 150):
        story.at(time_s, "c", events.RequestFinished("big", "unavailable", 1, reason="The worker for layers 4-7 ..."))
    told = story.told()
    assert told.causes == [(Kind.SEGMENTATION_FAULT, "b")]
    assert (told.first.count, told.first.mended_s) == (3, None)
    assert told.first.consequences[1:] == ("The deployment big failed.", "A request to big failed (2 times).")


def test_another_deployments_failure_is_not_put_down_to_a_crash():
    told = trio().at(50, "b", SEGFAULT).at(51, "a", troubled("A tensor is missing.", "failed", "small")).told()
    assert told.causes == [(Kind.SEGMENTATION_FAULT, "b"), (Kind.DEPLOYMENT_FAILED, "a")]
    assert told.diagnosis.others[0].headline.endswith("this reason: A tensor is missing.")


def test_what_the_operator_asked_for_is_no_fault():
    story = Story("a", "b", "c", "d").runs("a", 0, 300).runs("b", 0, 100, stops=True).runs("c d", 0, 150)
    story.at(40, "b", exited("stopped")).at(41, "a", events.DeploymentChanged("big", "undeployed"))
    story.at(42, "c", events.RequestFinished("big", "unavailable", 1, reason="big was undeployed."))
    story.at(95, "b", exited("signal", "SIGTERM")).loses(100, "a", "b", refused=True)  # its farewell was lost
    story.sees(150, "a", "c", "left").at(151, "a", troubled("Node c has left."))  # its last event was lost
    story.at(150, "a", story.roster("a", revoked="d")).at(150, "d", events.NodeStopped(False, "It was revoked."))
    told = story.told(now_s=300)
    assert told.causes == []
    assert told.markdown.startswith("# Healthy")


def test_nodes_that_boot_in_any_order_are_no_fault():
    story = Story("a", "b").runs("a b", 0, 50, stops=True).runs("a", 100, 400).runs("b", 300, 400)
    assert story.sees(110, "a", "b", "dead", "none", 0).sees(302, "a", "b", "alive").told(now_s=400).causes == []


def test_a_deployment_that_waits_for_a_stopped_node_is_told_though_it_is_no_fault():
    story = Story("a", "b").runs("a", 0, 200).runs("b", 0, 100, stops=True).at(101, "a", troubled("Node b has left."))
    told = story.photographs(110, "a", events.NameView("big", 3, "p", id_of("b"))).told(now_s=200)
    assert told.causes == []
    assert "Not answering: big. Node b has left." in told.terminal


@pytest.mark.parametrize(
    ("refused", "path", "kind"),
    [(True, "direct", Kind.NODE_KILLED), (False, "direct", Kind.NODE_SILENT), (True, "relayed", Kind.NODE_SILENT)],
)
def test_a_node_whose_events_end_is_called_killed_only_if_its_own_machine_said_so(refused, path, kind):
    story = (
        Story("a", "b", "c").runs("a b", 0, 200).runs("c", 0, 100).loses(100, "a b", "c", refused=refused, path=path)
    )
    told = story.at(108, "a", troubled("Node c is not responding.")).told(now_s=200)
    assert told.causes == [(kind, "c")]
    assert bool(told.first.doubt) == (kind is Kind.NODE_SILENT)
    assert "The deployment big could not answer." in told.first.consequences


@pytest.mark.parametrize(("boot", "words"), [("first", "its process died"), ("second", "its machine restarted")])
def test_a_start_that_follows_no_stop_shows_a_kill_that_nobody_saw(boot, words):
    told = Story("a").runs("a", 0, 100).runs("a", 103, 200, boot=boot).told()
    assert told.causes == [(Kind.NODE_KILLED, "a")]
    assert words in told.first.headline
    assert told.first.mended_s == pytest.approx(START_S + 103)


def test_events_that_end_because_their_collector_did_accuse_nobody():
    assert trio(100).told(idle_node=id_of("a")).causes == [(Kind.NODE_KILLED, "a")]
    story = Story("a", "b", "c").runs("a", 0, 100, stops=True).runs("b c", 0, 98)
    assert story.told(idle_node=id_of("a")).causes == []


def test_heartbeats_that_have_just_stopped_are_told_before_any_verdict():
    story = Story("a", "b").runs("a", 0, 200).runs("b", 0, 190)
    assert story.told(now_s=200).causes == [(Kind.NODE_SILENT, "b")]
    assert Story("a").runs("a", 0, 100).told(now_s=900, is_collector=True).causes == [(Kind.NODE_SILENT, "a")]


def test_nodes_that_kept_recording_were_partitioned_even_if_a_firewall_refused_for_them():
    story = trio().loses(50, "a b", "c", back_s=90, refused=True).loses(50, "c", "a b", back_s=90)
    told = story.delays(91, "a", "c", 5, "direct").told()
    assert [told.first.headline, *told.diagnosis.others] == ["A network partition cut node c off from a and b."]
    assert "The view of c: c listed a as dead at 00:00:57" in told.markdown


def test_an_even_split_names_both_sides():
    story = Story(*"abcd").runs("a b c d", 0, 200).loses(50, "a b", "c d").loses(50, "c d", "a b")
    assert story.told().first.headline == "A network partition cut nodes c and d off from a and b."


def test_a_partition_and_then_a_kill_are_two_causes():
    story = Story("a", "b").runs("a", 0, 300).runs("b", 0, 120).runs("b", 200, 300)
    told = story.loses(50, "a", "b", back_s=202).loses(50, "b", "a").sees(202, "b", "a", "alive").told()
    assert told.causes == [(Kind.PARTITION, "b"), (Kind.NODE_KILLED, "b")]


def test_a_long_pause_is_a_freeze_and_a_short_one_explains_nothing():
    frozen = trio().loses(50, "a b", "c", back_s=71).at(70, "c", events.Paused(19)).delays(70, "a", "c", 19, "direct")
    assert frozen.told().causes == [(Kind.NODE_FROZEN, "c")]
    busy = trio().loses(50, "a b", "c", back_s=71).loses(50, "c", "a b", back_s=71).at(54, "c", events.Paused(2.1))
    busy.at(49, "a", events.Paused(4))
    assert busy.told().causes == [(Kind.PARTITION, "c")]
    late = events.ReplyDelayed(id_of("c"), "direct", 4.5, 200)
    assert trio().at(54, "c", events.Paused(3)).at(54, "a", late).told().causes == []


def test_a_running_node_that_missed_nobody_while_others_missed_it_had_stalled():
    story = trio().loses(50, "a b", "c", back_s=60).at(60, "a", events.ReplyDelayed(id_of("c"), "direct", 9, 200))
    assert story.told().causes == [(Kind.NODE_FROZEN, "c")]


def relayed():
    return Story("a", "b", "c", "relay").runs("a b c relay", 0, 200)


def test_late_replies_between_all_relayed_nodes_are_the_relays_and_so_are_the_deaths_that_they_cause():
    story = relayed().delays(60, "a", "b", 9).delays(60, "a", "c", 9).delays(61, "b", "c", 9)
    told = (
        story.loses(51, "a", "b c", back_s=62, path="relayed").loses(51, "b c", "a", back_s=62, path="relayed").told()
    )
    assert told.causes == [(Kind.RELAY, "relay")]
    assert (told.first.headline, told.first.doubt) == ("The relay held messages for up to 9.0 s.", "")


def test_late_replies_of_one_relayed_node_are_not_the_relays():
    assert relayed().delays(60, "a", "c", 3).delays(60, "b", "c", 3).told().causes == [(Kind.SLOW_LINK, "c")]
    assert "cannot rule out a slow link at a and c" in relayed().delays(60, "a", "c", 3).told().first.doubt


def test_a_stray_late_reply_is_no_fault():
    assert relayed().at(60, "a", events.ReplyDelayed(id_of("b"), "relayed", 2.5, 200)).told().causes == []


def test_a_relay_that_dies_is_the_cause_and_not_the_nodes_behind_it():
    story = Story("a", "b", "c", "relay").runs("a", 0, 200).runs("b c relay", 0, 50)
    told = story.loses(50, "a", "relay", refused=True).loses(50, "a", "b c", path="relayed").told(now_s=200)
    assert told.causes == [(Kind.NODE_KILLED, "relay")]
    assert told.first.consequences == ("a, b and c lost each other, since their traffic went through it.",)


def test_a_relay_that_has_only_just_been_lost_is_the_cause_and_a_blink_of_one_is_nothing():
    story = Story("a", "b", "relay").runs("a", 0, 60).runs("b relay", 0, 50)
    told = story.loses(50, "a", "b relay", path="relayed").told(now_s=60)
    assert told.causes == [(Kind.RELAY, "relay")]
    assert "cannot tell a relay that is down or holds messages from a cut in the link of a" in told.first.doubt
    assert relayed().loses(50, "a", "relay", back_s=56).told().causes == []


def test_a_relays_restart_does_not_explain_losing_it_after_it_was_back():
    story = Story("a", "b", "relay").runs("a", 0, 60).runs("b", 0, 50).runs("relay", 0, 44, stops=True)
    story.runs("relay", 48, 50).at(49, "a", events.PathChanged(id_of("relay"), "none", "direct"))
    assert story.loses(50, "a", "b relay", path="relayed").told(now_s=60).causes == [(Kind.RELAY, "relay")]


def test_a_relay_that_pauses_briefly_is_the_one_cause_of_the_late_replies():
    told = relayed().at(60, "relay", events.Paused(3)).delays(60, "a", "b", 3).told()
    assert [told.first.headline, *told.diagnosis.others] == ["The relay held messages: it was frozen for 3.0 s."]


def test_a_relayed_node_that_is_cut_off_is_not_the_relays_fault():
    story = relayed().loses(50, "a b", "c", path="relayed").loses(50, "c", "a b relay", path="relayed")
    assert story.told().causes == [(Kind.PARTITION, "c")]


def test_a_relay_that_all_lose_while_it_runs_is_the_cause():
    story = relayed().loses(50, "a", "b c relay", path="relayed").loses(50, "b", "a c relay", path="relayed")
    assert story.loses(50, "c", "a b relay", path="relayed").told().causes == [(Kind.RELAY, "relay")]


def test_a_host_name_is_the_cause_of_the_failed_join_and_is_over_when_it_resolves():
    unresolved = events.Dialed("hub.example:7447", "unresolved", False)
    reason = "Could not reach the cluster: hub.example:7447 does not resolve."
    story = Story("a", "b").runs("a", 0, 99).runs("b", 10, 11).at(10.5, "b", unresolved)
    told = story.at(11, "b", events.JoinFailed(reason), events.NodeStopped(False, reason)).told()
    assert told.causes == [(Kind.UNRESOLVED_HOST, "b")]
    assert told.first.consequences == (f"Node b could not join: {reason}",)
    mended = trio().at(5, "b", unresolved).at(9, "b", events.Dialed("hub.example:7447", "failed", False))
    mended.at(70, "b", events.Dialed("hub.example:7447", "dialing", False, "its name now resolves"))
    assert mended.told().first.mended_s == pytest.approx(START_S + 70)


def test_a_node_that_restarts_and_cannot_resolve_its_peer_does_not_accuse_that_peer():
    story = Story("a", "b").runs("b", 0, 60).at(1, "b", events.Dialed("hub.example:7447", "unresolved", False))
    assert story.sees(10, "b", "a", "dead", "none", 0).told().causes == [(Kind.UNRESOLVED_HOST, "b")]


def with_a_name(reaches_c_s):
    story, entry = trio(), events.RegisterName("big", 2, "p", id_of("a"))
    for name, time_s in (("a", 60), ("b", 61), ("c", reaches_c_s)):
        story.photographs(1, name)
        if time_s:
            story.at(time_s, name, entry)
    return story


def test_a_name_that_a_running_node_never_gets_is_a_fault_unless_a_partition_explains_it():
    assert with_a_name(64).told().causes == []
    assert with_a_name(None).told().causes == [(Kind.MISSING_NAME, "c")]
    assert "did not resolve for 70 s" in with_a_name(130).photographs(100, "c").told().first.headline
    told = with_a_name(None).loses(20, "a b", "c").loses(20, "c", "a b").told()
    assert told.causes == [(Kind.PARTITION, "c")]
    assert "big never resolved on node c" in told.first.consequences[0]


def test_a_full_disk_is_the_cause_of_what_fails_for_space_and_of_nothing_else():
    story = trio().at(50, "b", FULL).at(55, "b", exited("exited", lines=["OSError: No space left on device"]))
    story.at(56, "b", events.SliceWaiting("big", 4, 8, "disk", "b has no disk space")).at(90, "b", SEGFAULT)
    told = story.at(150, "b", events.DiskChanged("fine", "/var/lib/baton", 10**10)).told()
    assert told.causes == [(Kind.DISK_FULL, "b"), (Kind.SEGMENTATION_FAULT, "b")]
    assert len(told.first.consequences) == 2
    assert told.first.mended_s == pytest.approx(START_S + 150)


def months():
    """With a crash in the second week, which was soon over."""
    return trio(90 * DAY, every_s=DAY).at(9 * DAY, "b", SEGFAULT).at(9 * DAY + 5, "a", READY)


def test_an_old_fault_that_was_mended_leaves_a_cluster_healthy_and_is_found_with_since():
    told = months().told()
    assert told.causes == []
    assert "## Earlier\n\n- 2025-03-10 00:00:00 UTC. It was over 5.0 s later. The worker on node b" in told.markdown
    assert months().at(89.9 * DAY, "c", FULL).told(since_s=DAY).causes[0] == (Kind.SEGMENTATION_FAULT, "b")


def test_todays_fault_comes_before_this_mornings_and_before_one_that_has_stood_for_weeks():
    story = months().at(30 * DAY, "a", FULL)
    assert story.told().causes == [(Kind.DISK_FULL, "a")]
    story.at(90 * DAY - 9 * HOUR, "b", SEGFAULT).at(90 * DAY - 9 * HOUR + 5, "a", READY)
    told = story.at(90 * DAY - 60, "c", exited("memory", "SIGKILL")).told()
    assert told.causes == [(Kind.OUT_OF_MEMORY, "c"), (Kind.DISK_FULL, "a"), (Kind.SEGMENTATION_FAULT, "b")]
    assert "Also: The disk of node a is full." in told.terminal


def test_a_deploy_that_failed_this_morning_does_not_come_before_a_crash_just_now():
    story = months().at(89.5 * DAY, "a", troubled("A tensor is missing.", "failed", "small"))
    told = story.at(90 * DAY - 60, "b", SEGFAULT).at(90 * DAY - 55, "a", READY).told()
    assert told.causes == [(Kind.SEGMENTATION_FAULT, "b"), (Kind.DEPLOYMENT_FAILED, "a")]


def test_a_member_that_failed_last_week_and_is_still_down_is_not_healthy():
    story = Story("a", "b").runs("a", 0, 9 * DAY, every_s=DAY).runs("b", 0, 50)
    told = story.at(50, "b", events.NodeStopped(False, "Cannot listen on 10.0.0.5:7447.")).told()
    assert told.first.headline == "Node b stopped with an error: Cannot listen on 10.0.0.5:7447."


def test_revoking_a_dead_node_ends_its_fault():
    story = Story("a", "b").runs("a", 0, 5 * DAY, every_s=HOUR).runs("b", 0, 100).loses(100, "a", "b", refused=True)
    assert story.told().causes == [(Kind.NODE_KILLED, "b")]
    told = story.at(HOUR, "a", story.roster("a", revoked="b")).told()
    assert (told.causes, len(told.diagnosis.earlier)) == ([], 1)


def test_an_earlier_run_at_the_same_collector_does_not_spoil_a_healthy_one():
    story = Story("a", "b").runs("b", 0, 100, run="one").at(50, "b", SEGFAULT).runs("a", 200, 300, run="two")
    told = story.told(now_s=300, is_collector=True)
    assert told.causes == []
    assert Kind.SEGMENTATION_FAULT in [each.kind for each in told.diagnosis.earlier]


@pytest.mark.parametrize("seed", range(10))
def test_the_first_cause_is_the_first_whatever_the_clocks_say(seed):
    chance = random.Random(seed)
    story = Story("a", "b", "c", ahead_s={name: chance.uniform(-DAY, DAY) for name in "bc"}).runs("a b c", 0, 60)
    order = chance.sample("abc", 3)
    for place, name in enumerate(order):
        story.at(30 + place / 10, name, SEGFAULT)
    assert [node for _, node in story.told().causes] == order


def test_missing_events_are_owned_up_to():
    told = trio().told(keep=lambda record: record.name != "c" and not (record.name == "b" and 5 <= record.sequence < 9))
    assert told.terminal.startswith("Healthy as far as its events show, but some are missing.")
    assert "Missing: No event of c is held.\n  Missing: 4 events of b were lost." in told.terminal
