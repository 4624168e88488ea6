"""A training slice's peak stays under its estimate, with all that may be in flight. It is also the program measured."""

import ctypes
import importlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton_agent.coordinator.estimate import Capacity, Span, estimate_slice
from baton_contract import training as contract
from baton_contract import worker_pb2 as pb
from baton_worker import backends, tuning
from baton_worker.engine.backend import Progress
from tests.memory import resident_bytes

WIDE = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
EXPERTS = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 32, "num_experts_per_tok": 8}
# Each makes some terms the largest: the architecture, its sizes, the slice's layers, the rank and the longest example.
SHAPES = {
    "graphs_in_flight": ("llama", WIDE | {"num_hidden_layers": 7}, range(6), 16, 500),
    "many_layers": ("llama", {"hidden_size": 96, "intermediate_size": 512, "num_hidden_layers": 41}, range(40), 4, 256),
    "long_examples": ("gpt2", {"hidden_size": 64, "n_inner": 4096, "max_position_embeddings": 2048}, range(2), 4, 2048),
    "attention_in_blocks": ("gemma2", {"num_attention_heads": 48, "max_position_embeddings": 1024}, range(2), 4, 1024),
    "large_vocabulary": ("gemma2", {"vocab_size": 262144, "hidden_size": 16}, range(3, 4), 4, 256),
    "high_rank": ("llama", WIDE, range(4), 512, 16),
    "all_weights": ("llama", WIDE | {"vocab_size": 32768, "tie_word_embeddings": True}, range(4), 0, 64),
    "all_experts": ("granitemoe", EXPERTS, range(1, 3), 0, 256),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_peak_is_under_the_estimate(tmp_path, shape):
    from tests.parity.tiny import save_model  # the measured program must not import it

    model_type, sizes, layers, rank, longest = SHAPES[shape]
    manifest = backends.inspect(save_model(model_type, tmp_path, **sizes)).manifest
    request = pb.LoadRequest(path=str(tmp_path), training=pb.Training(rank=rank), context_tokens=longest, threads=1)
    request.first_layer, request.end_layer = layers.start, layers.stop
    request.layer_count = len(manifest.cpu.layer_bytes)
    footprint = contract.footprint(manifest, request.training, longest, on_card=False)
    plan = estimate_slice(pb.Manifest(cpu=footprint), Capacity(longest, 1, longest), "", [Span(None, layers)])
    # The first shape compiles its own kernels.
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")} if shape == next(iter(SHAPES)) else {}
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    environment = os.environ | contract.ENVIRONMENT | cache
    used = json.loads(subprocess.check_output(command, input=request.SerializeToString(), cwd=root, env=environment))
    working_bytes = plan.estimated_bytes - footprint.runtime_bytes
    print(shape, used, plan.estimated_bytes, working_bytes)
    assert used["peak"] <= plan.estimated_bytes
    assert working_bytes / 5 < used["growth"] <= working_bytes


def fill(request):
    import torch  # only after the tuning

    from baton_worker.reference.kernels.tuning import warm_up

    importlib.import_module("baton_worker.training.loading")
    warm_up({torch.bfloat16 if request.training.rank else torch.float32})
    first_peak = resident_bytes(os.getpid())
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    empty = resident_bytes(os.getpid(), "VmRSS")
    learner = backends.load(request, Progress())
    length, width = request.context_tokens, json.loads(Path(request.path, "config.json").read_text())
    example = pb.Example(tokens=[index % 256 for index in range(length)], counted=b"\0" + b"\1" * (length - 1))
    examples = [example] * max(1, contract.MICRO_BATCH_TOKENS // length)
    hidden = b"\0\0\0\x3f" * len(examples) * (length - 1) * (width.get("hidden_size") or width["n_embd"])
    batch = pb.TrainingStep(micro_batch=pb.MicroBatch(examples=examples, hidden=hidden, loss_weight=1))
    is_last = request.end_layer == request.layer_count
    flying = 0 if is_last else contract.tokens_in_flight(length) // (len(examples) * length)
    come_back = learner.take_back if request.first_layer == 0 else learner.run
    learner.run(pb.TrainingStep(begin=True))
    # It fills, stays full for two micro-batches, and empties.
    for turn in range(2 * flying + 2):
        if turn >= flying and not is_last:
            come_back(pb.TrainingStep(gradient=hidden))
        if turn < flying + 2:
            learner.run(batch)
    learner.run(pb.TrainingStep(update=pb.Update(learning_rate=1e-3, scale=1)))
    with tempfile.TemporaryDirectory() as folder:
        learner.save(Path(folder))
        learner.restore(Path(folder))
    peak = resident_bytes(os.getpid())
    return {"peak": max(first_peak, peak), "growth": peak - empty}


if __name__ == "__main__":
    tuning.apply()
    with ThreadPoolExecutor(1) as thread:  # as in a worker, since malloc treats other threads differently
        print(json.dumps(thread.submit(fill, pb.LoadRequest.FromString(sys.stdin.buffer.read())).result()))
