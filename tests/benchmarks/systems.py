"""The things being compared. Each answers some conversations at once, greedily, and says what memory it holds."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from tests.harness import BATON, serving
from tests.memory import resident_bytes
from tests.oracle import Oracle


@dataclass(frozen=True)
class Answer:
    text: str
    tokens: int


class Baton:
    """Over HTTP, streaming through the official SDK, with default settings."""

    def __init__(self, node, client):
        self._node, self._client = node, client
        self._model = node.deployment()["name"]

    @classmethod
    @contextlib.contextmanager
    def running(cls, model, slices, baton=BATON):
        with serving(model, "--slices", slices, baton=baton) as node, node.client() as client:
            yield cls(node, client)

    def answer(self, conversations, max_tokens):
        with ThreadPoolExecutor(len(conversations)) as clients:
            return list(clients.map(lambda messages: self._stream(messages, max_tokens), conversations))

    def memory_bytes(self):
        """The peaks of the agent and of every worker, added up."""
        return sum(map(resident_bytes, [self._node.process.pid, *self._node.pids()]))

    def _stream(self, messages, max_tokens):
        *chunks, last = self._client.chat.completions.create(
            model=self._model,
            messages=messages,
            temperature=0,
            max_tokens=max_tokens,
            stream=True,
            stream_options={"include_usage": True},
        )
        return Answer("".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.completion_tokens)


class Transformers:
    """`generate` in float32 on one padded batch, in a process of its own. It pays nothing for HTTP."""

    def __init__(self, process):
        self._process = process

    @classmethod
    @contextlib.contextmanager
    def running(cls, model):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load, (model,)) as process:
            yield cls(process)

    def answer(self, conversations, max_tokens):
        return self._process.submit(_generate, conversations, max_tokens).result()

    def memory_bytes(self):
        """What it holds at rest, which is less than its peak: loading also maps the 16-bit file."""
        return resident_bytes(self._process.submit(os.getpid).result(), "VmRSS")


_loaded = []


def _load(model):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    _loaded.append(Oracle(model))


def _generate(conversations, max_tokens):
    (oracle,) = _loaded
    oracle.tokenizer.padding_side = "left"
    batch = oracle.tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    rows = oracle.model.generate(**batch, do_sample=False, max_new_tokens=max_tokens)[:, batch["input_ids"].shape[1] :]
    end = oracle.tokenizer.eos_token_id
    return [Answer(oracle.text(ids), ids.index(end) + 1 if end in ids else len(ids)) for ids in rows.tolist()]
