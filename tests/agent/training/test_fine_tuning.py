"""A whole job on a real node, with a tiny model, through the official SDK."""

import openai
import pytest

from tests.agent.training.data import drill
from tests.harness import Node, wait_for
from tests.parity.tiny import save_model

# The SDK marks all of fine-tuning so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    node, model = Node(tmp_path_factory.mktemp("state")), tmp_path_factory.mktemp("model")
    save_model("llama", model)
    node.run("import", model, "--name", "tiny")
    with node.running():
        yield node


def holders_of(node, text):
    return [path for path in node.state.rglob("*") if path.is_file() and text in path.read_bytes()]


def test_a_job_turns_uploaded_files_into_a_stored_adapter_and_a_curve(node):
    client = node.client(api_key=node.run("key", "create", "ann").stdout.strip())
    jobs, file = client.fine_tuning.jobs, client.files.create(file=("drill.jsonl", drill(12)), purpose="fine-tune")
    chosen = {"n_epochs": 4, "batch_size": 5, "learning_rate_multiplier": 20}
    method = {"type": "supervised", "supervised": {"hyperparameters": chosen}}
    job = jobs.create(model="TINY", training_file=file.id, method=method, suffix="zoo", seed=3, metadata={"by": "ann"})
    assert (job.status, job.model, job.fine_tuned_model) == ("validating_files", "tiny", None)
    client.files.delete(file.id)

    assert node.run("jobs", "follow", job.id).stdout.startswith("tiny-ft-zoo-")
    job = jobs.retrieve(job.id)
    type(job).model_validate(job.to_dict())
    assert (job.status, job.error, job.seed, job.hyperparameters.to_dict()) == ("succeeded", None, 3, chosen)
    assert job.fine_tuned_model.startswith("tiny-ft-zoo-")
    assert (node.state / "models" / job.fine_tuned_model / "files/adapter_config.json").exists()

    events = list(jobs.list_events(job.id, limit=5))
    assert events == jobs.list_events(job.id, limit=100).data
    curve = [event.data for event in reversed(events) if event.type == "metrics"]
    assert [(point["step"], point["total_steps"]) for point in curve] == [(step, 12) for step in range(1, 13)]
    assert curve[-1]["train_loss"] < curve[0]["train_loss"] - 1
    assert f"baton deploy {job.fine_tuned_model}" in events[0].message
    (checkpoint,) = jobs.checkpoints.list(job.id)
    type(checkpoint).model_validate(checkpoint.to_dict())
    assert (checkpoint.step_number, checkpoint.fine_tuned_model_checkpoint) == (12, job.fine_tuned_model)

    with pytest.raises(openai.BadRequestError, match="has succeeded"):
        jobs.cancel(job.id)
    assert node.status()["deployments"] == []
    wait_for(lambda: len(list((node.state / "training").rglob("*"))) == 4)  # the folder, two records and the events
    assert not holders_of(node, b"zebra")
    assert "already a model named" in node.refusal("train", "tiny", __file__, "--name", job.fine_tuned_model.upper())


def test_baton_train_gives_the_line_of_a_fault_and_nothing_else_remembers_the_data(node, tmp_path):
    data = tmp_path / "my data.jsonl"
    data.write_bytes(drill(3) + b'{"messages": [{"role": "okapi", "content": "zebra"}]}\n')
    assert "my data.jsonl, line 4" in node.refusal("train", "tiny", data, "--name", "never")
    job = node.json("jobs")["jobs"][0]
    assert (job["name"], job["status"], job["can_resume"]) == ("never", "failed", False)
    assert not holders_of(node, b"zebra")
    assert {path.parent.name for path in holders_of(node, b"okapi")} <= {job["id"]}
