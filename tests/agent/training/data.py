"""Examples for tests."""

import contextlib
import json
from pathlib import Path


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def jsonl(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def drill(count):
    """For a tiny model: every answer is the same."""
    return jsonl(chat(f"secret {'ab' * (number % 7)}{number}?", "zebra") for number in range(count))


def holders_of(folder, text):
    holders = []
    for path in filter(Path.is_file, folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):  # the node is still running
            holders += [path] * (text in path.read_bytes())
    return holders
