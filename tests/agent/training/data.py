"""Examples for tests."""

import json


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def jsonl(records):
    return "".join(f"{json.dumps(record)}\n" for record in records).encode()


def drill(count):
    """For a tiny model: every answer is the same."""
    return jsonl(chat(f"secret {'ab' * (number % 7)}{number}?", "zebra") for number in range(count))
