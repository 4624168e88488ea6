"""A real GGUF model across two real agents."""

import itertools

import llama_cpp
import psutil

from baton_agent.node.folder import StateFolder
from baton_worker.fast.files import layer_of, read_model
from baton_worker.fast.library import start
from tests.gguf_models import convert
from tests.models import SMOL
from tests.network.agents import NO_ROOM, on_loopback

LAYERS = 30
STORY = "Write a long story about a cat."
GREEDY = {"temperature": 0, "max_tokens": 32}


def held_tensors(path):
    with path.open("rb") as file:
        for name, tensor in read_model(path).tensors.items():
            file.seek(tensor.stored.start)
            if any(file.read(min(tensor.size_bytes, 4096))):
                yield name


def whole_answer(model):
    start()
    whole = llama_cpp.Llama(str(model), n_ctx=512, n_threads=1, n_threads_batch=1, flash_attn=True, verbose=False)
    return whole.create_chat_completion([{"role": "user", "content": STORY}], **GREEDY)["choices"][0]["message"][
        "content"
    ]


def test_a_node_gets_only_its_layers_and_the_answer_is_the_whole_models_even_if_a_worker_dies(tmp_path):
    # Not quantised, because a replay takes other steps, and quantised arithmetic magnifies their rounding.
    model = convert(SMOL, "f16")
    tensors, whole = read_model(model).tensors, whole_answer(model)
    # The importer runs no slice, or the others would keep spares of it.
    with on_loopback(tmp_path, ["hub", "one", "other"], founder=NO_ROOM) as cluster:
        hub = cluster["hub"]
        hub.run("import", model, "--name", "smol")
        hub.run("deploy", "smol", "--slices", 2, "--context", 512)

        (far,) = (part for part in hub.deployment()["slices"] if part["node"] == "other")
        layers = range(*far["layers"])
        # The embedding is the head too, so both slices have it.
        needed = {"token_embd.weight", *(name for name in tensors if layer_of(name) in layers)}
        needed |= {"output_norm.weight"} if layers.stop == LAYERS else set()
        (copy,) = StateFolder(cluster["other"].state).copies.glob(f"*/files/{model.name}")
        assert set(held_tensors(copy)) == needed
        assert 512 * copy.stat().st_blocks < sum(tensors[name].size_bytes for name in needed) + 2**22

        pieces = hub.stream("smol", STORY, **GREEDY)
        start_of_answer = "".join(itertools.islice(pieces, 3))
        psutil.Process(far["pid"]).kill()
        assert start_of_answer + "".join(pieces) == whole
        (again,) = (part for part in hub.deployment()["slices"] if part["node"] == "other")
        # A new worker's first step is the pipeline's own trial, and its second is the replay.
        assert again["pid"] != far["pid"]
        assert again["steps"] > 2
