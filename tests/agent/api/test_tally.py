from baton_agent.api.tally import Tally
from baton_contract.worker_pb2 import GenerateEvent


def test_a_failed_request_keeps_its_cause_but_not_what_that_quotes():
    tally = Tally("alpha", 0.0)
    tally.hear(GenerateEvent(failure="The answer could not be kept to its schema: CANARY. Simplify the schema."), 1.0)
    finished = tally.finish(1.0)
    assert (finished.outcome, finished.reason) == ("error", "The answer could not be kept to its schema")
