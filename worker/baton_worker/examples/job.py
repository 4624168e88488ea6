"""The `prepare` job. `baton_contract.examples` describes it."""

import io
import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from baton_contract.examples import MAX_DATA_BYTES, Preparation, Prepared
from baton_contract.jobs import Progress
from baton_worker.engine.backend import ModelError, Tokenizer
from baton_worker.examples import reading
from baton_worker.examples.layout import Layout, TooLong
from baton_worker.examples.records import Fault, parse

_SHOWN = 10


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    from baton_worker.reference.settings import read_settings
    from baton_worker.reference.tokenizer import ReferenceTokenizer

    order = Preparation(**json.loads(request))
    tokenizer = ReferenceTokenizer(Path(order.model), read_settings(Path(order.model)).config)
    return json.dumps(asdict(prepare(order, tokenizer, progress))).encode()


def prepare(order: Preparation, tokenizer: Tokenizer, progress: Progress) -> Prepared:
    if (size := Path(order.data).stat().st_size) > MAX_DATA_BYTES:
        raise ModelError(f"{order.name} has {size:,} bytes, and the limit is {MAX_DATA_BYTES:,}. Use fewer examples.")
    with (
        Path(order.data).open("rb") as data,
        io.TextIOWrapper(data, "utf-8-sig", "surrogateescape") as file,
        Path(order.output).open("wb") as output,
    ):
        tally, kind = _Tally(Layout(tokenizer, order.max_tokens), output), ""
        try:
            kind, records = reading.read(file)
            for count, (line, value) in enumerate(records):
                tally.take(line, value)
                if count % 100 == 0:
                    progress(f"Checking {order.name}", data.tell(), size)
        except Fault as fault:
            tally.refuse(fault.line or 1, fault)
    if tally.fault_count or not tally.sizes:
        Path(order.output).unlink()
        raise ModelError(tally.refusal(order.name) if size else f"{order.name} is empty.")
    return Prepared(f"{kind} of {' and '.join(tally.layouts)}", tally.sizes, tally.tokens, tally.counted, tally.notes())


class _Tally:
    """Writes the examples, and keeps what there is to say about them."""

    def __init__(self, layout: Layout, output: BinaryIO) -> None:
        self.sizes: list[int] = []
        self.tokens: list[int] = []
        self.counted: list[int] = []
        self.layouts: Counter[str] = Counter()
        self.fault_count = 0
        self._layout = layout
        self._output = output
        self._faults: list[str] = []
        self._longest_tokens = 0  # of those that are too long
        self._unused: set[str] = set()
        self._unanswered = self._divided = 0

    def take(self, line: int, value: Any) -> None:
        try:
            if isinstance(value, Fault):
                raise value
            record = parse(value)
            examples = self._layout.examples(record)
        except Fault as fault:
            self.refuse(line, fault)
            return
        self.layouts[record.layout] += 1
        if len(self._unused) < _SHOWN:
            self._unused |= record.unused
        self._unanswered += record.taught[-1] < len(record.conversation.messages) - 1
        self._divided += len(examples) > 1
        for example in examples:
            self.sizes.append(self._output.write(example.SerializeToString()))
            self.tokens.append(len(example.tokens))
            self.counted.append(sum(example.counted))

    def refuse(self, line: int, fault: Fault) -> None:
        self.fault_count += 1
        if len(self._faults) < _SHOWN:
            self._faults.append(f"line {line}: {fault.cause}")
        if isinstance(fault, TooLong):
            self._longest_tokens = max(self._longest_tokens, fault.tokens)

    def refusal(self, name: str) -> str:
        if not self.fault_count:
            return f"{name} holds no examples."
        lines = [f"{name}, {fault}" for fault in self._faults]
        if more := self.fault_count - len(lines):
            lines.append(f"And {more:,} more.")
        if self._longest_tokens:
            lines.append(
                "No example is ever cut or dropped. Shorten or delete the long ones, or give "
                f"--max-tokens {self._longest_tokens} if the model's context allows it."
            )
        return "\n".join(lines)

    def notes(self) -> list[str]:
        unused = ", ".join(repr(name[:40]) for name in sorted(self._unused)[:_SHOWN])
        notes = {
            f"These fields are not used: {unused}.": self._unused,
            f"Conversations that go on after their last answer, which teaches nothing: {self._unanswered:,}.": (
                self._unanswered
            ),
            f"Conversations that became several examples, since the template rewrites earlier turns: "
            f"{self._divided:,}.": self._divided,
        }
        return [note for note, applies in notes.items() if applies]
