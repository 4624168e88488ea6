"""What keeps a model from being removed, beside the listings."""

import contextlib

from baton_agent.durable import read_versioned
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import Model
from baton_agent.training.folder import ID_PREFIX, JobFolder
from baton_agent.training.record import FORMAT, Job


def refuse_if_jobs_need(state: StateFolder, name: str) -> None:
    """A job has a listing only while it holds workers. Its record is there whether or not the coordinator runs."""
    for _, job in _jobs(state):
        if not job.status.has_ended and job.order.model.lower() == name.lower():
            raise BatonError(
                f"The job {job.id}, which is {job.status.replace('_', ' ')}, makes {job.name} from {job.order.model}. "
                f"Let it end, or run `baton jobs cancel {job.name}`."
            )


def models_of_jobs(state: StateFolder) -> list[Model]:
    """Those that a job may yet read here: to check its examples, or to make a model of its checkpoint."""
    models = []
    for folder, job in _jobs(state):
        with contextlib.suppress(OSError, ValueError):
            if not job.status.has_ended or folder.checkpoint():
                models.append(folder.model())
    return models


def _jobs(state: StateFolder) -> list[tuple[JobFolder, Job]]:
    jobs = []
    for folder in map(JobFolder, sorted(state.training.glob(f"{ID_PREFIX}*"))):
        # One that cannot be read is never run.
        with contextlib.suppress(BatonError, OSError, ValueError, KeyError, TypeError):
            jobs.append((folder, Job.model_validate_json(read_versioned(folder.record, FORMAT))))
    return jobs
