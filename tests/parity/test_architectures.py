"""Every row of the architecture table, whole and in slices, beside transformers."""

from dataclasses import replace
from functools import partial

import pytest

from baton_worker.reference import paging
from baton_worker.reference.architectures import ARCHITECTURES, Positions, Windows
from baton_worker.reference.slice import ReferenceSlice
from tests.parity.proof import TOLERANCE, A, Oracle, Pipeline, largest_error, on_every_device
from tests.parity.tiny import FULL, SETTINGS, save_model

# A quirk that is missing must be plain to see, not a near miss.
PLAINLY_WRONG = 100 * TOLERANCE


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(model_type):
        if model_type not in made:
            folder = save_model(model_type, tmp_path_factory.mktemp(model_type))
            made[model_type] = folder, Oracle(folder)
        return made[model_type]

    return model


def error_in_two_slices(models, model_type):
    folder, oracle = models(model_type)
    return largest_error(Pipeline(folder, [2]), oracle)


def test_every_row_of_the_table_has_a_model_to_prove_it():
    assert sorted(ARCHITECTURES) == sorted(SETTINGS)


@on_every_device
@pytest.mark.parametrize("cuts", [(), (2,), (1, 3)], ids=["whole", "two_slices", "three_slices"])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_slices_give_the_logits_of_transformers(models, model_type, cuts, device, record_property):
    folder, oracle = models(model_type)
    assert oracle.logits(A).std() > 1, "the logits are too small for the tolerance to mean anything"
    error = largest_error(Pipeline(folder, cuts, device), oracle)
    measure = {"name": model_type, "check": "slices", "device": device, "error": error, "tolerance": TOLERANCE}
    record_property("error", measure)
    assert error < TOLERANCE


def changes_to_the_table():
    for model_type, row in ARCHITECTURES.items():
        for quirk in ("embedding_scale", "logit_scale", "logit_cap"):
            if getattr(row, quirk):
                yield pytest.param(model_type, {quirk: None}, id=f"{model_type}-{quirk}")
        if row.windows is not Windows.NONE:
            yield pytest.param(model_type, {"windows": Windows.NONE}, id=f"{model_type}-window")
        if row.windows is Windows.TYPED:
            yield pytest.param(model_type, {"windows": Windows.UNIFORM}, id=f"{model_type}-layer_types")
    yield pytest.param("olmoe", {"windows": Windows.UNIFORM}, id="olmoe-ignoring_its_window")


@pytest.mark.parametrize(("model_type", "change"), list(changes_to_the_table()))
def test_parity_fails_without_a_quirk_of_the_table(models, monkeypatch, model_type, change):
    monkeypatch.setitem(ARCHITECTURES, model_type, replace(ARCHITECTURES[model_type], **change))
    assert error_in_two_slices(models, model_type) > PLAINLY_WRONG


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        pytest.param("gemma2", {"softcap": None}, id="gemma2-attention_cap"),
        pytest.param("gemma3_text", {"softcap": 2.0}, id="gemma3_text-ignoring_its_attention_cap"),
        pytest.param("gpt_oss", {"sinks": None}, id="gpt_oss-sinks"),
        pytest.param("granite", {"scale": 12**-0.5}, id="granite-attention_multiplier"),
        pytest.param("gpt2", {"scale": 12**-0.5}, id="gpt2-scale_by_layer"),
    ],
)
def test_parity_fails_without_a_quirk_of_attention(models, monkeypatch, model_type, change):
    attend = paging.attend
    monkeypatch.setattr(paging, "attend", lambda *arguments, **keywords: attend(*arguments, **keywords | change))
    assert error_in_two_slices(models, model_type) > PLAINLY_WRONG


@pytest.mark.parametrize(
    "model_type", [name for name, row in ARCHITECTURES.items() if row.positions is Positions.ROTARY_BY_LAYER_TYPE]
)
def test_parity_fails_with_one_rotary_table_for_both_layer_types(models, monkeypatch, model_type):
    def one_table(self, x, positions):
        return [self._model.rotary(x, positions, FULL)] * len(self._layers)

    monkeypatch.setattr(ReferenceSlice, "_rotations", one_table)
    assert error_in_two_slices(models, model_type) > PLAINLY_WRONG


def without_learned_positions(first, last):
    first._model = replace(first._model, learned_positions=None)


def without_head_bias(first, last):
    last._model.head.bias = None


def with_a_scale_of(scale, first, last):
    first._architecture = replace(first._architecture, embedding_scale=lambda config: scale)


@pytest.mark.parametrize(
    ("model_type", "damage"),
    [
        pytest.param("gpt2", without_learned_positions, id="gpt2-learned_positions"),
        pytest.param("phi", without_head_bias, id="phi-head_bias"),
        # Gemma's own embedding module would round the square root of 48 to this, in bfloat16.
        pytest.param("gemma", partial(with_a_scale_of, 6.9375), id="gemma-float32_scale"),
    ],
)
def test_parity_fails_without_a_quirk_of_the_ends(models, model_type, damage):
    folder, oracle = models(model_type)
    pipeline = Pipeline(folder, [2])
    damage(*pipeline.slices)
    assert largest_error(pipeline, oracle) > 10 * TOLERANCE
