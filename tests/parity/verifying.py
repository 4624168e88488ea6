"""Asks the oracles of `baton verify`, and compares them with a model that is loaded whole."""

import numpy as np
import torch

from baton_contract.comparison import Question
from baton_contract.worker_pb2 import FORMAT_GGUF, FORMAT_SAFETENSORS
from baton_worker.comparison import streamed, unsliced
from tests.parity.proof import A, B, Oracle

PROMPTS, ANSWERS = [list(A[:20]), list(B[:1])], [list(A[20:26]), list(B[1:4])]


def ask(oracle, folder, prompts=PROMPTS, answers=ANSWERS, progress=lambda *_: None, **more):
    model_format = FORMAT_GGUF if oracle is unsliced else FORMAT_SAFETENSORS
    question = Question(model_format, prompts, answers, 3, 256, torch.get_num_threads())
    return oracle.score(folder, question, progress, **more)


def assert_scores(scores, logits, answer, tolerance):
    logprobs = torch.tensor(logits).log_softmax(-1)
    expected = torch.cat([logprobs[range(len(answer)), answer][:, None], logprobs.topk(3).values], dim=1)
    np.testing.assert_allclose(scores, expected, atol=tolerance)


def assert_equals_from_pretrained(folder, whole=None, **more):
    scores, whole = ask(streamed, folder, **more), whole or Oracle(folder)
    for logprobs, prompt, answer in zip(scores.logprobs, PROMPTS, ANSWERS, strict=True):
        assert_scores(logprobs, whole.logits((*prompt, *answer))[len(prompt) - 1 : -1], answer, 5e-5)
    return scores
