import pytest

from tests.parity.tiny import save_model


@pytest.fixture(scope="package")
def base(tmp_path_factory):
    """A tiny Llama whose head is its embedding."""
    return save_model("llama", tmp_path_factory.mktemp("base"), tie_word_embeddings=True, num_hidden_layers=3)
