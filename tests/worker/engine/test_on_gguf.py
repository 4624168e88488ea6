"""The engine's other tests run on the reference backend."""

import numpy as np
import pytest

from baton_contract.worker_pb2 import LoadRequest, Row
from baton_worker.engine.backend import ModelError
from baton_worker.engine.stage import Stage
from tests.parity.fast_models import LAYERS, load_slice, load_whole, write_model
from tests.worker.engine.grammar.test_guide import CITIES, are_cities, wanting
from tests.worker.engine.ring import Ring
from tests.worker.engine.test_echo import scoring


@pytest.mark.parametrize("cuts", [[range(LAYERS)], [range(1), range(1, LAYERS)]], ids=["whole", "sliced"])
def test_a_gguf_scores_a_prompt_and_follows_a_schema(tmp_path, cuts):
    path, prompt = write_model(tmp_path / "tiny.gguf"), list(range(10, 80))
    whole = load_whole(path)
    logits = whole.slice.forward([Row(tokens=prompt, outputs=len(prompt))], None)
    expected = logits[range(69), prompt[1:]] - np.logaddexp.reduce(logits[:-1], axis=1)
    # Its vocabulary is SentencePiece's, which spells "Ł" as bytes and puts a space before a text.
    requests = scoring(prompt, 0), wanting(CITIES)
    settings = LoadRequest(context_tokens=256, cache_tokens=256, parallel=4)

    async def scene():
        return await ring.events(requests[0]), await ring.text(requests[1])

    with Ring([load_slice(path, layers, LAYERS) for layers in cuts], settings, speculates=True) as ring:
        (_, echo, _), text = ring.play(scene)
    assert [each.logprob for each in echo.echo.tokens[1:]] == pytest.approx(expected, abs=0.02)
    assert are_cities(text)


def test_a_gguf_refuses_adapters(tmp_path):
    stage = Stage(load_whole(write_model(tmp_path / "tiny.gguf")).slice, is_last=True)
    with pytest.raises(ModelError, match="A GGUF takes no adapters"):
        stage.adapt({"a": str(tmp_path)})
