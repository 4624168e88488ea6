"""An embedding worker's peak stays under its estimate, from a first compilation to its longest inputs."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from baton_agent.node.folder import StateFolder
from baton_contract.worker_pb2 import MAX_EMBED_INPUTS
from baton_worker.embedding.embedder import CHARACTERS_PER_TOKEN, SPARE_CHARACTERS
from tests.harness import Node
from tests.memory import resident_bytes
from tests.models import MINILM, download_embedder
from tests.parity.fast_models import write_embedder

PARALLEL = 2
MODELS = {
    "minilm": lambda _: download_embedder(MINILM),
    "large_vocabulary": lambda _: download_embedder("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    "encoder_gguf": lambda folder: write_embedder(folder / "tiny.gguf", context_tokens=8192),
    "causal_gguf": lambda folder: write_embedder(folder / "tiny.gguf", "llama", "LAST", context_tokens=8192),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_peak_is_under_the_estimate(tmp_path, model):
    node = Node(tmp_path / "state")
    StateFolder(node.state).kernels.unlink()
    with node.running(MODELS[model](tmp_path), "--parallel", PARALLEL), ThreadPoolExecutor(PARALLEL) as clients:
        name, context = (node.deployment()[key] for key in ("name", "context"))

        def embed(inputs):
            return node.client().embeddings.create(model=name, input=inputs)

        tokenised = node.client(base_url=node.url).post("/tokenize", body={"prompt": "a"}, cast_to=object)
        start, word, *_, end = tokenised["tokens"]
        with pytest.raises(openai.BadRequestError, match="tokens"):
            embed("猫!" * ((CHARACTERS_PER_TOKEN * context + SPARE_CHARACTERS) // 2))
        inputs = [[start, *[word] * (context - 2), end], *[[start, end]] * (MAX_EMBED_INPUTS - 1)]
        assert [len(reply.data) for reply in clients.map(embed, [inputs] * PARALLEL)] == [len(inputs)] * PARALLEL
        (part,) = node.deployment()["slices"]
        peak_bytes = resident_bytes(part["pid"])
        print(f"{model}: {peak_bytes / 1e6:.0f} of {part['estimated_bytes'] / 1e6:.0f} MB")
        assert peak_bytes < part["estimated_bytes"]
