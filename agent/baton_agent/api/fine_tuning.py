"""`/v1/fine_tuning/jobs`."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from fastapi import APIRouter, Query, Request
from pydantic import Field, model_validator

from baton_agent.api.bodies import Json, ModelName, Object, by_type, expecting, invalid, read
from baton_agent.api.caller import caller_of
from baton_agent.api.description import takes
from baton_agent.api.dispatch import while_connected
from baton_agent.api.errors import DO_NOT_RETRY, ApiError
from baton_agent.api.files import as_api_errors
from baton_agent.documents.files import Files
from baton_agent.documents.naming import quoted
from baton_agent.training import calls
from baton_agent.training.calls import Desk, EventPage, JobPage, Verb
from baton_agent.training.limits import MAX_BATCH_EXAMPLES, MAX_EPOCHS, MAX_SEED
from baton_agent.training.record import Event, JobError, Options, Order, Source, Standing, Status, Use

MAX_PAGE = 10_000
_EVENT_ID = re.compile("ftevent-[0-9a-f]+-([0-9]{1,12})")
_METADATA_FILTER = re.compile(r"metadata\[(.*)\]", re.DOTALL)
_STATUSES = {
    "job_not_found": 404,
    "model_not_found": 404,
    "too_many_jobs": 429,
    "server_error": 500,
    "unavailable": 503,
    "disk_full": 507,
}

type _Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
type _FileId = Annotated[str, Field(max_length=100)]


class Hyperparameters(Object):
    n_epochs: Annotated[
        Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_EPOCHS)], expecting(f"'auto', or from 1 to {MAX_EPOCHS}")
    ] = "auto"
    batch_size: Annotated[
        Literal["auto"] | Annotated[int, Field(ge=1, le=MAX_BATCH_EXAMPLES)],
        expecting(f"'auto', or from 1 to {MAX_BATCH_EXAMPLES}"),
    ] = "auto"
    learning_rate_multiplier: Annotated[
        Literal["auto"] | Annotated[float, Field(gt=0, le=1000)], expecting("'auto', or above 0 and at most 1000")
    ] = "auto"


class Supervised(Object):
    hyperparameters: Hyperparameters | None = None


class Method(Object):
    type: Literal["supervised"]
    supervised: Supervised = Supervised()


class JobRequest(Object):
    unimplemented: ClassVar = {"integrations": ([],)}
    reasons: ClassVar = {"integrations": "Baton sends nothing to other services. Read the job's events instead"}

    model: ModelName
    training_file: _FileId
    validation_file: _FileId | None = None
    suffix: Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{0,64}$")] | None = None
    seed: Annotated[int, Field(ge=0, le=MAX_SEED)] = 0
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
        ]
        | None
    ) = None
    hyperparameters: Hyperparameters | None = None
    method: Annotated[Method, by_type(Method)] = Method(type="supervised")

    @model_validator(mode="after")
    def _has_one_set(self) -> Self:
        if self.hyperparameters and self.method.supervised.hyperparameters:
            raise invalid("hyperparameters", "give them here or in `method`, and not in both")
        return self

    def options(self) -> Options:
        given = self.hyperparameters or self.method.supervised.hyperparameters or Hyperparameters()
        return Options(
            epochs=None if given.n_epochs == "auto" else given.n_epochs,
            batch_size=None if given.batch_size == "auto" else given.batch_size,
            learning_rate_multiplier=1 if given.learning_rate_multiplier == "auto" else given.learning_rate_multiplier,
            seed=self.seed,
            validation_share=0,  # as at OpenAI, every example of the training file trains
        )


class FineTuningApi:
    def __init__(self, desk: Desk, files: Files) -> None:
        self._desk, self._files = desk, files

    def routes(self) -> APIRouter:
        router = APIRouter(prefix="/v1/fine_tuning/jobs")
        router.post("", openapi_extra=takes(JobRequest))(self.create_job)
        router.get("")(self.list_jobs)
        router.get("/{job_id}")(self.retrieve_job)
        router.post("/{job_id}/cancel")(self.cancel_job)
        router.post("/{job_id}/pause")(self.pause_job)
        router.post("/{job_id}/resume")(self.resume_job)
        router.get("/{job_id}/events")(self.list_job_events)
        router.get("/{job_id}/checkpoints")(self.list_job_checkpoints)
        return router

    async def create_job(self, http: Request) -> Json:
        request, caller = await read(http, JobRequest), caller_of(http)
        ids: dict[Use, str | None] = {"training": request.training_file, "validation": request.validation_file}
        sources = {use: await self._source(caller, use, each) for use, each in ids.items() if each is not None}
        order = Order(
            model=request.model,
            name=None,
            suffix=request.suffix,
            options=request.options(),
            sources=sources,
            metadata=request.metadata,
        )
        async with contextlib.AsyncExitStack() as stack:
            contents = {
                use: await stack.enter_async_context(contextlib.aclosing(self._files.content(caller, source.file_id)))
                for use, source in sources.items()
            }
            with as_api_errors("training_file"), refusals():
                return _describe(await while_connected(http.receive, self._desk.submit(caller, order, contents)))

    async def list_jobs(self, http: Request, after: str | None = None, limit: _Limit = 20) -> Json:
        query = http.query_params
        wanted = {found[1]: value for name, value in query.items() if (found := _METADATA_FILTER.fullmatch(name))}
        metadata = None if query.get("metadata") == "null" else wanted
        with refusals():
            page = JobPage(caller=caller_of(http), after=after or None, limit=limit + 1, metadata=metadata)
            return _page(list(map(_describe, await self._desk.list(page))), limit)

    async def retrieve_job(self, http: Request, job_id: str) -> Json:
        return _describe(await self._act(http, job_id, "get"))

    async def cancel_job(self, http: Request, job_id: str) -> Json:
        return _describe(await self._act(http, job_id, "cancel"))

    async def pause_job(self, http: Request, job_id: str) -> Json:
        return _describe(await self._act(http, job_id, "pause"))

    async def resume_job(self, http: Request, job_id: str) -> Json:
        return _describe(await self._act(http, job_id, "resume"))

    async def list_job_events(self, http: Request, job_id: str, after: str | None = None, limit: _Limit = 20) -> Json:
        """Newest first."""
        if after and not _EVENT_ID.fullmatch(after):
            raise ApiError(400, "after: it must be the id of an event.", param="after")
        number = int(after.rpartition("-")[2]) if after else None
        page = EventPage(caller=caller_of(http), job=job_id, newest_first=True, after=number, limit=limit + 1)
        with refusals():
            standing, events = await self._desk.events(page)
        return _page([_describe_event(_stem(standing), *each) for each in events], limit)

    async def list_job_checkpoints(
        self, http: Request, job_id: str, after: str | None = None, limit: _Limit = 10
    ) -> Json:
        """The latest, and the one that was made a model. Only that one has a name."""
        standing = await self._act(http, job_id, "get")
        job = standing.job
        kept = {each.step: each for each in (standing.checkpoint, job.stored) if each}
        data = [
            {
                "id": f"ftckpt-{_stem(standing)}-{step:012}",
                "object": "fine_tuning.job.checkpoint",
                "created_at": each.created_s,
                "fine_tuning_job_id": job.id,
                "fine_tuned_model_checkpoint": job.stored_as if each is job.stored else "",
                "step_number": step,
                "metrics": {"step": step, "train_loss": each.train_loss, "full_valid_loss": each.valid_loss},
            }
            for step, each in kept.items()
        ]
        return _page([each for each in data if not after or str(each["id"]) < after], limit)

    async def _act(self, http: Request, job_id: str, verb: Verb) -> Standing:
        with refusals():
            return await self._desk.act(calls.Request(caller=caller_of(http), job=job_id, verb=verb))

    async def _source(self, caller: str, use: Use, file_id: str) -> Source:
        with as_api_errors(param := f"{use}_file"):
            upload = (await self._files.describe(caller, file_id)).upload
        if upload.purpose != "fine-tune":
            message = f"{param}: its purpose is {upload.purpose}. Upload it with the purpose `fine-tune`."
            raise ApiError(400, message, param=param)
        return Source(name=quoted(upload.filename), size_bytes=upload.size_bytes, file_id=file_id)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except JobError as error:
        failure = error.failure
        status = _STATUSES.get(failure.code, 400)
        headers = {"Retry-After": "5"} if status == 503 else DO_NOT_RETRY
        raise ApiError(status, failure.message, param=failure.param or "", code=failure.code, headers=headers) from None


def _page(data: list[Json], limit: int) -> Json:
    shown = data[:limit]
    ends = {"first_id": shown[0]["id"] if shown else None, "last_id": shown[-1]["id"] if shown else None}
    return {"object": "list", "data": shown, "has_more": len(data) > limit, **ends}


def _stem(standing: Standing) -> str:
    return standing.job.id.partition("-")[2]


def _describe(standing: Standing) -> Json:
    job = standing.job
    order, recipe, has_succeeded = job.order, job.recipe, job.status is Status.SUCCEEDED
    files = {use: source.file_id or source.name for use, source in order.sources.items()}
    hyperparameters = {
        "n_epochs": (recipe or order.options).epochs or "auto",
        "batch_size": (recipe or order.options).batch_size or "auto",
        "learning_rate_multiplier": order.options.learning_rate_multiplier,
    }
    return {
        "id": job.id,
        "object": "fine_tuning.job",
        "created_at": job.created_s,
        "model": order.model,
        "organization_id": "baton",
        "status": job.status,
        "seed": order.options.seed,
        "hyperparameters": hyperparameters,
        "method": {"type": "supervised", "supervised": {"hyperparameters": hyperparameters}},
        "training_file": files["training"],
        "validation_file": files.get("validation"),
        "result_files": [],
        "integrations": [],
        "metadata": order.metadata,
        "fine_tuned_model": job.name if has_succeeded else None,
        "trained_tokens": recipe.trained_tokens if recipe and has_succeeded else None,
        "finished_at": job.finished_s,
        "estimated_finish": None if standing.left_s is None else int(time.time() + standing.left_s),
        "error": job.failure and job.failure.model_dump(exclude={"final"}),
    }


def _describe_event(stem: str, number: int, event: Event) -> Json:
    return {
        "id": f"ftevent-{stem}-{number:012}",
        "object": "fine_tuning.job.event",
        "created_at": event.created_s,
        "level": event.level,
        "message": event.message,
        "type": "metrics" if event.point else "message",
        "data": event.point.model_dump(exclude_none=True) if event.point else {},
    }
