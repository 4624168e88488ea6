"""The `compare` job: an oracle's logprobs for tokens that a deployment has generated."""

import json
from dataclasses import asdict
from pathlib import Path

from baton_contract.comparison import Question
from baton_contract.jobs import Progress
from baton_contract.worker_pb2 import FORMAT_GGUF


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    """The arguments are the folder of the whole model, and perhaps that of an adapter."""
    question, (folder, *adapter) = Question(**json.loads(request)), map(Path, arguments)
    if question.format == FORMAT_GGUF:
        from baton_worker.comparison import unsliced

        scores = unsliced.score(folder, question, progress)
    else:
        from baton_worker.comparison import streamed

        scores = streamed.score(folder, question, progress, *adapter)
    return json.dumps(asdict(scores)).encode()
