"""Compares a running deployment with an oracle on this host, which reads the model from this node's store."""

import json
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from baton_agent.cache_type import CacheType
from baton_agent.cli import client
from baton_agent.errors import BatonError
from baton_agent.models.files import Meter, sha256_of
from baton_agent.models.record import read_record
from baton_agent.models.store import FILES, Store
from baton_agent.node import resources
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, run_job
from baton_agent.sizes import format_bytes
from baton_agent.verification import verdict
from baton_agent.verification.trial import TOP_COUNT, Case, Reply, run_trial
from baton_contract.comparison import Question, Scores
from baton_contract.jobs import Progress
from baton_contract.worker_pb2 import GenerateEvent, GenerateRequest

# The libraries, and the activations of a small model.
LEAST_MEMORY_BYTES = 600_000_000
# A layer of a large model on a slow processor, or llama.cpp's first reading of a file from a slow disk.
_STALL_LIMIT_S = 3600.0
_MAKE_ROOM = "Free some memory, or run this on another member that has imported the model."


def check_deployment(
    state: StateFolder, node: httpx.Client, name: str, long_prompt_tokens: int, progress: Progress
) -> dict[str, Any]:
    """What `baton verify NAME --json` prints. It raises if there is no comparison to report."""
    parts = _ready_parts(node, name)
    deployment, name = parts[0], parts[-1]["name"]
    _spare_memory_bytes()  # a refusal should come before the minutes of work, and not after
    folders = [_intact_files(Store(state.models), node, part, name, progress) for part in parts]
    if read_record(folders[0].parent).manifest.embeds:
        raise BatonError(
            f"{name} is an embedding model, for which there is no oracle, so it is not verified. Its files here are "
            "intact. `baton verify`, with no name, checks this host's arithmetic for such models."
        )
    trials = [
        (number, case)
        for number in (pipeline["replica"] for pipeline in deployment["pipelines"])
        for case in run_trial(partial(_ask, node, name, number), deployment["context"], long_prompt_tokens, progress)
    ]
    cases = [case for _, case in trials]
    if list(map(_layout, _ready_parts(node, name))) != list(map(_layout, parts)):
        raise BatonError(f"{name} was deployed or placed anew while it was being checked. Run this again.")
    replies = [reply for case in cases for reply in case.replies]
    scores = _consult_oracle(state, folders, deployment | {"name": name}, replies, progress)
    allowed = verdict.tolerance(scores)
    rows = [_row(*trial, errors, allowed) for trial, errors in zip(trials, verdict.measure(cases, scores), strict=True)]
    is_within = all(row["passed"] for row in rows)
    if is_within and allowed.median > verdict.LOOSEST_MEDIAN:
        raise BatonError(
            f"{name} cannot be checked: its own rounding needs a tolerance of {allowed.median:.1f} nats, which would "
            "pass a broken model too. Use a quantisation with more bits, such as q8_0."
        )
    return {
        "name": name,
        "passed": is_within,
        "slices": _layout(deployment)[1],
        "oracle": scores.oracle,
        "arithmetic": scores.arithmetic,
        "tolerance": asdict(allowed),
        "cases": rows,
        "notes": _notes(deployment, cases, scores),
    }


def _get(node: httpx.Client, route: str, **parameters: str) -> Any:
    return client.checked(node.get(f"/control/{route}", params=parameters, timeout=client.QUICK_S)).json()


def _ready_parts(node: httpx.Client, name: str) -> list[dict[str, Any]]:
    """The deployment that has the pipeline, and then its adapter, if that is what was named."""
    found = _ready_deployment(node, name)
    return [_ready_deployment(node, found["base"]), found] if found["kind"] == "adapter" else [found]


def _ready_deployment(node: httpx.Client, name: str) -> dict[str, Any]:
    deployments = [each for each in _get(node, "status")["deployments"] if not each["job"]]
    found = next((each for each in deployments if each["name"].lower() == name.lower()), None)
    if found is None:
        others = f" These are: {', '.join(each['name'] for each in deployments)}." if deployments else ""
        raise BatonError(f"{name} is not deployed, so it cannot be checked.{others} Run `baton deploy {name}` first.")
    if found["state"] != "ready":
        raise BatonError(f"{name} is {found['state']}, so it cannot be checked now. {found['reason'] or ''}".rstrip())
    if found["ready_replicas"] < found["replicas"]:
        raise BatonError(f"Every replica is checked, so {name} cannot be checked now. {found['reason']}")
    return dict(found | _get(node, "cargo", name=name))


def _layout(deployment: dict[str, Any]) -> tuple[str, list[dict[str, Any]], str | None]:
    slices = [{key: part[key] for key in ("replica", "layers", "node", "compute")} for part in deployment["slices"]]
    return deployment["content"], slices, deployment["cache_type"]


def _spare_memory_bytes() -> int:
    """A tenth is left, or the kernel might end a worker to make room for the oracle."""
    spare_bytes = resources.free_memory_bytes(Path("/")) * 9 // 10
    if spare_bytes < LEAST_MEMORY_BYTES:
        raise BatonError(
            f"The oracle needs at least {format_bytes(LEAST_MEMORY_BYTES)} of memory, and this host can spare "
            f"{format_bytes(spare_bytes)}. {_MAKE_ROOM}"
        )
    return spare_bytes


def _intact_files(store: Store, node: httpx.Client, deployment: dict[str, Any], asked: str, progress: Progress) -> Path:
    """Every byte is hashed, because a slice on this node reads these same files, and would agree with any damage."""
    name = deployment["name"]
    stored = store.find(name)
    if stored is None or (record := read_record(store.folder / stored)).content != deployment["content"]:
        models = [each for each in _get(node, "models")["models"] if not each["only_copies"]]
        holders = [
            holder for each in models if each.get("content") == deployment["content"] for holder in each["nodes"]
        ]
        elsewhere = f"Run `baton verify {asked}` on {' or '.join(holders)}, or run" if holders else "Run"
        lack = "this node's store does not have it" if holders else "no store has it whole"
        raise BatonError(
            f"The oracle needs all of the {name} that is deployed, and {lack}. "
            f"{elsewhere} `baton import {name} --from-cluster` here first."
        )
    folder = store.folder / stored / FILES
    meter = Meter(progress, f"Checking the files of {name}", record.size_bytes)
    for file, facts in record.files.items():
        if not (folder / file).is_file() or sha256_of(folder / file, meter) != facts.sha256:
            raise BatonError(
                f"{folder / file} has changed since it was stored, so neither an oracle nor a slice that reads it can "
                f"be trusted. Import the model again, or run `baton import {name} --from-cluster`."
            )
    return folder


def _ask(node: httpx.Client, name: str, replica: int, requests: Sequence[GenerateRequest]) -> list[Reply]:
    threads = ThreadPoolExecutor(len(requests))
    try:
        return list(threads.map(partial(_ask_one, node, name, replica), requests))
    finally:
        threads.shutdown(wait=False)  # Ctrl-C does not wait for an answer


def _ask_one(node: httpx.Client, name: str, replica: int, request: GenerateRequest) -> Reply:
    events, target = [], {"name": name, "replica": str(replica)}
    with node.stream("POST", "/control/generate", params=target, content=request.SerializeToString()) as reply:
        for line in map(json.loads, reply.iter_lines()):
            event = GenerateEvent.FromString(bytes.fromhex(line.get("event", "")))
            if trouble := line.get("error") or event.failure or event.refusal.message:
                raise BatonError(f"{name} failed a request, so it is not verified. {trouble}")
            events.append(event)
    deltas = [event.delta for event in events if event.HasField("delta")]
    finished = next((event.finished for event in events if event.HasField("finished")), None)
    if finished is None or (request.ignore_eos and len(deltas) != request.max_tokens):
        raise BatonError(
            f"{name} gave {len(deltas)} tokens where {request.max_tokens} were due, so it is not verified."
        )
    return Reply(
        prompt=list(request.token_ids.ids or events[0].accepted.prompt),
        answer=[delta.token for delta in deltas],
        logprobs=[[token.logprob, *(top.logprob for top in token.top)] for delta in deltas for token in delta.tokens],
        is_greedy=not request.sampling.temperature,
        cached_tokens=finished.cached_tokens,
        guessed_tokens=finished.accepted_guesses + finished.rejected_guesses,
    )


def _consult_oracle(
    state: StateFolder, folders: list[Path], deployment: dict[str, Any], replies: Sequence[Reply], progress: Progress
) -> Scores:
    question = Question(
        format=deployment["format"],
        prompts=[reply.prompt for reply in replies],
        answers=[reply.answer for reply in replies],
        top_count=TOP_COUNT,
        context_tokens=deployment["context"],
        threads=resources.usable_cores(Path("/"), os.sched_getaffinity(0)),
        quantised_cache=deployment["cache_type"] == CacheType.Q8_0,
    )
    job = Job(
        ["compare", *map(str, folders)],
        purpose=f"computes the oracle for {deployment['name']}",
        memory_limit_bytes=_spare_memory_bytes(),
        stall_limit_s=_STALL_LIMIT_S,
        request=json.dumps(asdict(question)).encode(),
        remedy=f"Nothing was verified. If memory ran short, lower --prompt-tokens. {_MAKE_ROOM}",
    )
    return Scores(**json.loads(run_job(state, job, progress)))


def _row(replica: int, case: Case, errors: verdict.Errors, allowed: verdict.Errors) -> dict[str, Any]:
    return {
        "name": case.name,
        "replica": replica,
        "passed": verdict.is_within(errors, allowed),
        "prompt_tokens": sum(len(reply.prompt) for reply in case.replies),
        "cached_tokens": sum(reply.cached_tokens for reply in case.replies),
        "compared_tokens": sum(len(reply.answer) for reply in case.replies),
        "guessed_tokens": sum(reply.guessed_tokens for reply in case.replies),
        # JSON has no infinity.
        "error": {key: value if math.isfinite(value) else None for key, value in asdict(errors).items()},
    }


def _notes(deployment: dict[str, Any], cases: Sequence[Case], scores: Scores) -> list[str]:
    """What the deployment can do and the trial did not reach."""
    notes, window = [], scores.window_tokens
    longest = max(len(reply.prompt) for case in cases for reply in case.replies)
    if window and longest <= window < deployment["context"]:
        notes.append(f"No prompt passed the sliding window. To check that too, add --prompt-tokens {window + 100}.")
    if deployment["parallel"] == 1:
        notes.append("It runs one request at a time, so no step held several.")
    return notes
