"""What watches a cluster through an upgrade: clients behind a load balancer, and the files of its weights."""

import contextlib
import itertools
import threading
from collections import Counter
from pathlib import Path

import openai

from baton_contract import HOLES_FILE
from tests.harness import wait_for

PROMPTS = ("Write a long story about a cat.", "Count from one to fifty.")
TOKENS = 48
_PAUSE_S = 0.5


def weights(state):
    """A file that is made again has another inode, and one that is written to another time."""
    files = (*Path(state).glob("models/*/files/*"), *Path(state).glob("copies/*/files/*"))
    return {str(path): (path.stat().st_ino, path.stat().st_mtime_ns) for path in files if path.name != HOLES_FILE}


def pieces(client, model, prompt, tokens=TOKENS):
    """Of a streamed answer, which must come to its end."""
    messages, reason = [{"role": "user", "content": prompt}], None
    options = {"temperature": 0, "max_tokens": tokens, "stream": True, "extra_body": {"ignore_eos": True}}
    for chunk in client.chat.completions.create(model=model, messages=messages, **options):
        reason = reason or chunk.choices[0].finish_reason
        yield from filter(None, [chunk.choices[0].delta.content])
    assert reason, "the stream ended before the answer did"


def answers(machine, model):
    with machine.client() as client, _on(machine):
        return {prompt: "".join(pieces(client, model, prompt)) for prompt in PROMPTS}


class Traffic:
    """Streams answers and checks them, from every member in turn whose /health was 200 when it was last asked.

    Each machine keeps its API's address. No client tries anything twice. Leaving the block asserts that none failed.
    """

    def __init__(self, machines, model, expected):
        assert all(expected.values())
        self.answered, self.failures = Counter(), []
        self._clients = {machine: machine.client(max_retries=0) for machine in machines}
        self._model, self._expected = model, expected
        self._healthy, self._ending = set(), threading.Event()
        self._threads = [threading.Thread(target=self._check, args=[machine]) for machine in machines]
        self._threads += [threading.Thread(target=self._ask, args=[prompt]) for prompt in expected]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._ending.set()
        for thread in self._threads:
            thread.join()
        for client in self._clients.values():
            client.close()
        print(f"Right answers by member: {dict(self.answered)}. Failures: {self.failures}")
        assert not self.failures

    def wait_for_answers(self):
        """Returns once every member has given another whole answer."""
        before, names = self.answered.copy(), [machine.name for machine in self._clients]
        wait_for(lambda: self.failures or all(self.answered[name] > before[name] for name in names), 600)
        assert not self.failures

    def _check(self, machine):
        client = self._clients[machine]
        with _on(machine):
            while not self._ending.wait(_PAUSE_S):
                try:
                    client.get(str(client.base_url.join("/health")), cast_to=object, options={"timeout": 5})
                except openai.APIError:
                    self._healthy.discard(machine)
                else:
                    self._healthy.add(machine)

    def _ask(self, prompt):
        for machine in itertools.cycle(self._clients):
            if self._ending.wait(_PAUSE_S * (machine in self._healthy or not self._healthy)):
                return
            if machine not in self._healthy:
                continue
            try:
                with _on(machine):
                    text = "".join(pieces(self._clients[machine], self._model, prompt))
                assert text == self._expected[prompt], text
            except Exception as error:
                self.failures.append(f"{machine.name}: {error!r}")
            else:
                self.answered[machine.name] += 1


def _on(machine):
    return machine.host.entered() if machine.host else contextlib.nullcontext()
