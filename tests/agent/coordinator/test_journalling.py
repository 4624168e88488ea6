"""What deployments and requests leave in the journal."""

import pytest

from baton_agent.diagnostics import events

pytestmark = pytest.mark.anyio

SECRET = "the client's own words"


async def test_a_deployment_and_its_requests_are_recorded_without_their_text(rig):
    records = []
    rig.agent.cluster.journal.subscribe(records.append)

    def recorded(kind):
        return [record.event for record in records if isinstance(record.event, kind)]

    await rig.deploy(slices=2)
    (placed,) = recorded(events.Placed)
    assert [(part.first_layer, part.end_layer) for part in placed.slices] == [(0, 3), (3, 6)]

    await rig.answer(SECRET)
    await rig.answer("once 3:crash")
    await (await rig.open_stream()).aclose()
    rig.script({"load": "refuse"})
    await rig.failure("3:crash")
    await rig.agent.cluster.changes.until(lambda: rig.agent.router.listings.get("alpha").trouble)
    await rig.undeploy()
    assert "no model named" in await rig.try_deploy("gamma")

    requests = recorded(events.RequestFinished)
    outcomes = [(each.outcome, each.prompt_tokens, each.recoveries) for each in requests]
    assert outcomes == [("ok", 1, 0), ("ok", 1, 1), ("cancelled", 1, 0), ("unavailable", 1, 0)]
    assert 0 < requests[0].first_token_s <= requests[0].total_s
    assert requests[2].completion_tokens == 1
    assert ["it broke" in each.cause for each in recorded(events.RequestRecovered)] == [True]
    assert ["is missing" in each.reason for each in recorded(events.SliceFailed)] == [True]
    assert [each.ready for each in recorded(events.RingChanged)].count(True) == 2
    changes = [(each.deployment, each.state) for each in recorded(events.DeploymentChanged)]
    assert changes == [("alpha", "ready"), ("alpha", "failed"), ("alpha", "undeployed"), ("gamma", "abandoned")]
    assert not any(SECRET.encode() in record.line() for record in records)
