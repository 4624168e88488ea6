from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_agent.errors import BatonError
from baton_agent.models import names


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/m/Llama-3.1-8B", "Llama-3.1-8B"),
        ("/m/Llama-3.1-8B/model.safetensors", "Llama-3.1-8B"),
        ("/m/mon modèle (copie)", "mon-modele-copie"),
        ("/m/猫", "model"),
        ("/m/big.Q4_K_M-00002-of-00003.GGUF", "big.Q4_K_M"),
        ("/hub/models--org--Smol-1.7B/snapshots/12fd25f7", "Smol-1.7B"),
        ("/hub/models--org--Smol-GGUF/snapshots/12fd25f7/smol-q8_0.gguf", "smol-q8_0"),
    ],
)
def test_the_default_name_comes_from_the_path(path, name):
    assert names.default_name(Path(path)) == name


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(max_size=200))
def test_any_text_can_be_made_a_name(text):
    assert names.is_valid(names.made_valid(text))


@pytest.mark.parametrize("name", ["", "..", "../x", "a/b", ".staging", "-x", "a b", "a\n", "é", "x" * 97])
def test_a_name_that_is_unsafe_as_a_folder_or_an_id_is_refused(name):
    with pytest.raises(BatonError, match="cannot be a model's name"):
        names.checked(name)
