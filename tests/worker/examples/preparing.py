import json
from itertools import accumulate, groupby, pairwise

from baton_contract.examples import Preparation
from baton_contract.worker_pb2 import Example
from baton_worker.examples.job import prepare
from tests.worker.engine.talkers import Words

TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)


def prepared(folder, data, tokenizer=None, max_tokens=1000):
    """The job's result and its examples. Data that is no text is written as JSONL."""
    if isinstance(data, list):
        data = "".join(f"{json.dumps(record)}\n" for record in data)
    (folder / "data").write_bytes(data.encode() if isinstance(data, str) else data)
    order = Preparation("", str(folder / "data"), "my.data", str(folder / "out"), max_tokens)
    result = prepare(order, tokenizer or Words(TEMPLATE), lambda *_: None)
    written = (folder / "out").read_bytes()
    return result, [Example.FromString(written[start:end]) for start, end in pairwise([0, *accumulate(result.sizes)])]


def shown(folder, data, tokenizer=None):
    """Each example as text, with what counts towards the loss between « and »."""
    tokenizer, texts = tokenizer or Words(TEMPLATE), []
    for example in prepared(folder, data, tokenizer)[1]:
        runs = groupby(zip(example.tokens, example.counted, strict=True), key=lambda pair: pair[1])
        spelt = [(counts, b"".join(tokenizer.spelling(token) for token, _ in run).decode()) for counts, run in runs]
        texts.append("".join(f"«{text}»" if counts else text for counts, text in spelt))
    return texts


def chat(*turns, **more):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)], **more}
