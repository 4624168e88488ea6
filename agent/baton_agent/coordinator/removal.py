"""What keeps a model from being removed, beside the listings."""

import contextlib

from baton_agent.durable import read_versioned
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.training.folder import ID_PREFIX, JobFolder
from baton_agent.training.record import FORMAT, Job


def refuse_if_jobs_need(state: StateFolder, name: str) -> None:
    """A job has a listing only while it holds workers. Its record is there whether or not the coordinator runs."""
    for job in _jobs(state):
        if not job.status.has_ended and job.order.model.lower() == name.lower():
            raise BatonError(
                f"The job {job.id}, which is {job.status.replace('_', ' ')}, makes {job.name} from {job.order.model}. "
                f"Let it end, or run `baton jobs cancel {job.name}`."
            )


def _jobs(state: StateFolder) -> list[Job]:
    jobs = []
    for path in sorted(state.training.glob(f"{ID_PREFIX}*")):
        # One that cannot be read is never run.
        with contextlib.suppress(BatonError, OSError, ValueError, KeyError, TypeError):
            jobs.append(Job.model_validate_json(read_versioned(JobFolder(path).record, FORMAT)))
    return jobs
