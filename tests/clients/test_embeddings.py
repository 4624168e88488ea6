"""Real embedding models beside sentence-transformers, and LangChain's OpenAIEmbeddings."""

import sys
from pathlib import Path

import numpy as np
import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.harness import BATON, serving
from tests.models import MINILM, download_embedder
from tests.parity.tiny_encoders import WIDTH, save_encoder

LEAST_COSINE = 0.999
TEXTS = [
    "The cat sat on the mat.",
    "Rain is expected in the north tomorrow.",
    "a",
    "  Spaces, a tab\tand\r\nline ends.  ",
    "Café naïve Ünïcode: щ猫 🙂",
    "A title [SEP] an abstract </s> <pad> [MASK]",
    "def main():\n    return {'key': 1_000}",
    " ".join(["The operator carried one file through the gate."] * 10),
]


@pytest.fixture(scope="module")
def node(baton):
    # The converter is in .venv, which this environment is made from.
    with serving(baton=Path(sys.base_prefix, "bin/baton") if baton == BATON else baton) as node:
        node.run("pull", MINILM, "--name", "minilm")
        node.run("deploy", "minilm")
        yield node


def embed(node, name, texts):
    return np.array([each.embedding for each in node.client().embeddings.create(model=name, input=texts).data])


def compare(node, name, folder, texts=TEXTS):
    found, expected = embed(node, name, texts), SentenceTransformer(str(folder), device="cpu").encode(texts)
    lengths = [np.linalg.norm(vectors, axis=1) for vectors in (found, expected)]
    cosines = (found * expected).sum(1) / np.prod(lengths, axis=0)
    print(f"{name}: least cosine {cosines.min():.7f}, largest difference {np.abs(found - expected).max():.1e}")
    assert cosines.min() > LEAST_COSINE
    np.testing.assert_allclose(*lengths, rtol=0.01)


def test_minilm_matches_up_to_its_limit_and_refuses_what_the_library_would_cut(node):
    compare(node, "minilm", download_embedder(MINILM), [*TEXTS, "word " * 254])
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 257 tokens, but this deployment's limit is 256"):
        embed(node, "minilm", ["short", "word " * 255])


@pytest.mark.parametrize("quantisation", ["f16", "q8_0"])
def test_its_gguf_matches_too_with_the_same_limit(node, quantisation):
    name = node.run("convert", "minilm", "--quantize", quantisation).stdout.strip()
    node.run("deploy", name)
    assert node.deployment(name)["context"] == 256
    compare(node, name, download_embedder(MINILM))
    node.run("undeploy", name)


@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_other_published_models_match(node, repository):
    folder = download_embedder(repository)
    name = node.run("import", folder).stdout.strip()
    node.run("deploy", name)
    compare(node, name, folder)
    node.run("undeploy", name)


def test_a_model_as_todays_library_saves_it_matches(node, tmp_path):
    save_encoder(tmp_path / "encoder", "roberta")
    parts = [
        modules.Transformer(str(tmp_path / "encoder"), max_seq_length=40),
        modules.Pooling(WIDTH, ("weightedmean", "cls", "max"), include_prompt=False),
        modules.Dense(3 * WIDTH, 24),
        modules.Normalize(),
    ]
    settings = {"prompts": {"query": "Find: "}, "default_prompt_name": "query", "truncate_dim": 20}
    SentenceTransformer(modules=parts, **settings).save(str(tmp_path / "saved"), create_model_card=False)
    node.run("import", tmp_path / "saved")
    node.run("deploy", "saved")
    assert node.deployment("saved")["context"] == 40
    compare(node, "saved", tmp_path / "saved", TEXTS[:3])
    node.run("undeploy", "saved")


def test_langchain_finds_the_right_document(node):
    settings = {"model": "minilm", "base_url": f"{node.url}/v1", "api_key": node.key}
    store = InMemoryVectorStore.from_texts(TEXTS, OpenAIEmbeddings(check_embedding_ctx_length=False, **settings))
    assert [each.page_content for each in store.similarity_search("weather forecast", k=1)] == [TEXTS[1]]


def test_the_ids_that_langchain_sends_by_default_are_refused_with_the_remedy(node):
    # "hello world" in OpenAI's cl100k_base. LangChain would fetch that table from the internet.
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(node, "minilm", [[15339, 1917]])


def test_verify_says_that_it_cannot_check_it(node):
    assert "is an embedding model" in node.refusal("verify", "minilm")
