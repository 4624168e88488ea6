"""The `compare` job: an oracle's logprobs for tokens that a deployment has generated."""

import json
from dataclasses import asdict
from pathlib import Path

from baton_contract.comparison import Question
from baton_contract.jobs import Progress
from baton_contract.worker_pb2 import FORMAT_GGUF


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    """The argument is the folder of the whole model."""
    question = Question(**json.loads(request))
    if question.format == FORMAT_GGUF:
        from baton_worker.comparison.unsliced import score
    else:
        from baton_worker.comparison.streamed import score
    return json.dumps(asdict(score(Path(*arguments), question, progress))).encode()
