"""What operators, clients and time do to a sound cluster, of which a summary must say nothing false."""

import pytest

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.finding import Kind
from tests.agent.diagnostics.report.stories import DAY, READY, SEGFAULT, START_S, Story, exited, id_of

HEALTHY = "Healthy: nothing went wrong."
ON_A = events.NameView("big", 3, "p", id_of("a"))
RETURNS = "The model returns by itself when it can."
JOB = "training@ftjob-1"


def pair(until_s=200, **options):
    return Story("a", "b").runs("a b", 0, until_s, **options)


def change(state, reason="", deployment="big"):
    return events.DeploymentChanged(deployment, state, reason)


def job(state, reason=""):
    return events.TrainingChanged("ftjob-1", "tuned", "big", state, 7, reason)


def title(told):
    return told.terminal.partition("\n")[0]


def from_s(time_s, name):
    """What that node's journal holds once it has rotated."""
    return lambda record: record.name != name or record.wall_s >= START_S + time_s


def test_a_deployment_answers_again_after_a_nodes_restart():
    story = Story("a", "b").runs("a", 0, 200).runs("b", 0, 100, stops=True).runs("b", 110, 200)
    story.at(101, "a", change("troubled", "Node b has left.")).at(120, "a", READY).photographs(150, "a", ON_A)
    assert title(story.told(now_s=200)) == HEALTHY
    assert "Not answering" not in story.at(199, "a", events.RingChanged("big", "p", False)).told(now_s=200).terminal


def test_a_return_that_has_rotated_out_of_a_busy_journal_is_not_missed():
    story = pair().at(20, "a", change("troubled", "Node b has left.")).at(30, "b", READY)
    story.photographs(150, "a", events.NameView("big", 3, "p", id_of("b")))
    assert "Not answering" not in story.told(now_s=200, keep=from_s(100, "b")).terminal


def test_a_pipeline_that_served_on_while_the_coordinator_was_cut_off_is_answering():
    story = pair().at(5, "b", READY).at(50, "a", change("troubled", "The coordinator hears no other node."))
    story.photographs(150, "a", events.NameView("big", 3, "p", id_of("b")))
    assert "Not answering" not in story.told(now_s=200).terminal


def test_a_coordinator_that_starts_before_the_others_finds_no_fault_in_their_absence():
    story = Story("a", "b").runs("a b", 0, 50, stops=True).runs("a", 100, 400).runs("b", 300, 400)
    story.sees(110, "a", "b", "dead", "none", 0).sees(302, "a", "b", "alive").at(310, "a", READY)
    story.at(111, "a", change("troubled", f"No node that is up holds big. {RETURNS}"))
    story.at(150, "a", events.RequestFinished("big", "unavailable", 1, reason=f"big cannot answer. {RETURNS}"))
    assert story.told(now_s=400).causes == []
    story.at(390, "a", change("troubled", f"The model does not fit. {RETURNS}"))
    assert story.told(now_s=400).causes == [(Kind.DEPLOYMENT_FAILED, "a")]


def test_a_refused_deploy_is_told_and_is_not_the_failure_of_what_goes_on_serving():
    story = pair().at(5, "a", READY, change("ready")).photographs(9, "a", ON_A)
    story.at(50, "a", change("abandoned", "The model does not fit."))
    told = story.told(now_s=200)
    assert told.terminal.splitlines()[::2] == [
        "Healthy, but a deploy failed.",
        "  Not deployed: big, at 2025-03-01 00:00:50 UTC. The model does not fit.",
    ]
    assert title(story.told(now_s=200, since_s=60)) == HEALTHY
    assert story.at(90, "b", SEGFAULT).told().causes == [(Kind.SEGMENTATION_FAULT, "b")]
    assert "Not deployed" not in story.at(95, "a", change("ready")).told().terminal


def test_a_refused_deploy_does_not_hide_a_deployment_that_is_down():
    story = pair().at(5, "a", change("troubled", "Node c has left.")).at(50, "a", change("abandoned", "No room."))
    assert "Not answering: big. Node c has left." in story.photographs(60, "a", ON_A).told(now_s=200).terminal


def test_a_lost_replica_is_told_until_it_returns_and_any_replicas_return_ends_an_outage():
    def summary():
        return story.told(now_s=200).terminal

    story = pair().at(5, "a", change("degraded", "Replica 2 cannot answer.", "big#2")).photographs(60, "a", ON_A)
    story.at(10, "a", events.RingChanged("big", "other", True))
    assert "Short of a replica: big. Replica 2 cannot answer." in summary() and "Not answering" not in summary()
    story.at(70, "a", change("troubled", "Node c has left."))
    assert "Not answering: big." in summary()
    story.at(80, "b", events.RingChanged("big#2", "q", True))
    assert "Short of" not in summary() and "Not answering" not in summary()


def test_a_replicas_crash_explains_its_deployments_requests_and_its_remedy_names_the_deployment():
    story = pair().at(9, "b", exited("exited", cause="exited with status 1", deployment="big#2"))
    told = story.at(10, "a", events.RequestFinished("big", "unavailable", 1, reason="It was cut off.")).told()
    assert len(told.causes) == 1 and "`baton deploy big`" in told.terminal


def test_a_clients_impossible_schema_is_no_fault_and_damaged_weights_are():
    def failing(reason):
        return pair().at(9, "b", events.RequestFinished("big", "error", 1, reason=reason)).told().causes

    assert failing("The answer could not be kept to its schema") == []
    assert failing("The model computed logits that are not finite numbers") == [(Kind.DEPLOYMENT_FAILED, "b")]


def test_a_request_to_an_adapter_fails_because_its_bases_worker_did():
    reason = "tuned cannot answer. The worker for layers 4-7 of big on b was killed."
    story = pair().at(9, "b", SEGFAULT).at(10, "a", events.RequestFinished("tuned", "unavailable", 1, reason=reason))
    assert story.told().causes == [(Kind.SEGMENTATION_FAULT, "b")]


def test_a_job_that_gives_way_or_is_cancelled_is_no_fault_and_one_that_fails_is_told():
    story = pair().at(5, "a", job("started")).photographs(60, "a", events.NameView(JOB, 2, None, None))
    story.at(50, "a", change("troubled", "It gave its memory to big.", JOB), job("interrupted", "It gave way."))
    assert title(story.told(now_s=200)) == HEALTHY
    told = story.at(70, "a", job("failed", "The loss is not finite.")).told(now_s=200)
    assert title(told) == "Healthy, but a fine-tuning job failed."
    assert "Job failed: tuned (ftjob-1), at 2025-03-01 00:01:10 UTC. The loss is not finite." in told.terminal
    assert title(story.at(80, "a", job("started"), job("cancelled")).told(now_s=200)) == HEALTHY


@pytest.mark.parametrize("ending", ["memory", "exited"])
def test_the_remedy_for_a_jobs_worker_is_not_to_deploy(ending):
    first = pair().at(9, "b", exited(ending, deployment=JOB)).at(10, "a", job("failed", "It ended.")).told().first
    assert "deploy" not in first.remedy
    assert first.consequences == ("The fine-tuning job tuned failed.",)


@pytest.mark.parametrize(
    ("name", "end"), [("big", change("abandoned")), (JOB, job("cancelled")), (JOB, job("failed"))], ids=str
)
def test_a_lack_of_memory_is_over_once_nothing_waits_for_it(name, end):
    story = pair(9 * DAY, every_s=DAY).at(9, "b", events.SliceWaiting(name, 4, 8, "memory", "b has no room"))
    assert story.told().causes == [(Kind.OUT_OF_MEMORY, "b")]
    assert story.at(60, "a", end).told().causes == []


def test_a_death_whose_verdict_has_rotated_away_is_still_told_until_the_node_is_revoked():
    story = Story("a", "b").runs("a", 0, 300).runs("b", 0, 50).loses(50, "a", "b").at(200, "a", Story("a").roster("a"))
    story.photographs(290, "a", dead="b")
    assert story.told(now_s=300, keep=from_s(100, "a")).causes == [(Kind.NODE_SILENT, "b")]
    story.at(295, "a", story.roster("a", revoked="b"))
    assert story.told(now_s=300, keep=from_s(100, "a")).causes == []


def test_a_node_that_stopped_for_its_revocation_did_not_fail_though_that_roster_has_rotated_away():
    story = Story("a", "b").runs("a", 0, 300).runs("b", 0, 50)
    story.at(50, "b", events.NodeStopped(False, "This node was revoked from its cluster."))
    assert story.at(200, "a", story.roster("a", revoked="b")).told(keep=from_s(100, "a")).causes == []


def test_a_death_from_before_a_nodes_oldest_event_is_not_called_a_freeze_or_a_partition():
    story = Story("a", "b").runs("a", 0, 300).runs("b", 0, 50).runs("b", 80, 300).loses(50, "a", "b", back_s=82)
    assert story.told(keep=from_s(200, "b")).causes == [(Kind.NODE_SILENT, "b")]


def test_a_disk_that_filled_before_the_oldest_event_is_still_full():
    story = pair().at(9, "b", events.DiskChanged("full", "/var/lib/baton", 0)).photographs(150, "b", free_bytes=0)
    assert story.told().causes == story.told(keep=from_s(100, "b")).causes == [(Kind.DISK_FULL, "b")]


def test_a_pipeline_whose_node_has_just_stopped_is_not_answering():
    story = Story("a", "b").runs("a", 0, 102).runs("b", 0, 100, stops=True).at(5, "b", READY)
    story.at(101, "a", change("troubled", "Node b has left.")).photographs(9, "a", events.NameView("big", 3, "p", None))
    assert "Not answering: big. Node b has left." in story.told(now_s=102).terminal
