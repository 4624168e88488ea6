"""`baton convert` on every architecture and type, and on a real model from the hub to its answer."""

import re
import signal

import pytest

from baton_contract.conversion import TYPES
from tests.harness import Node
from tests.models import SMOL
from tests.parity.tiny import SETTINGS, YARN
from tests.worker.conversion.trials import EXACT, run_trials

# The tiny models have settings that no published model has. These are put back to the published ones.
PUBLISHED = {
    "qwen2_moe": {"mlp_only_layers": []},
    "qwen3_moe": {"mlp_only_layers": []},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3_text": {"query_pre_attn_scalar": 16, "attn_logit_softcapping": None},
    "cohere": {"use_qk_norm": False},
    "phi": {"qk_layernorm": False, "intermediate_size": 192, "num_key_value_heads": 4},
    "olmo3": {"rope_parameters": None},
    "olmoe": {"num_key_value_heads": 4, "clip_qkv": None},
    "stablelm": {"qk_layernorm": False},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0]},
    "gpt_oss": {"swiglu_limit": 7.0},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "exaone4": {"layer_types": ["full_attention"] * 4, "sliding_window": None},
    "ministral3": {
        "sliding_window": None,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
}


def trials(settings):
    return {
        name: {
            "model_type": name,
            "tokenizer": "sentencepiece" if name.startswith(("gemma", "phi3")) else "known",
            "settings": settings.get(name),
        }
        for name in SETTINGS
        if name != "glm4"  # Its converter looks up tokens that only the real vocabulary has.
    }


def test_every_architecture_converts_faithfully(tmp_path):
    results = run_trials(tmp_path, trials(PUBLISHED))
    assert {
        name: each.get("refusal") or each["error"] for name, each in results.items() if each.get("error", 1) > EXACT
    } == {}


def test_odd_settings_are_converted_faithfully_or_refused(tmp_path):
    results = run_trials(tmp_path, {name: each for name, each in trials({}).items() if name in PUBLISHED})
    assert {name: each["error"] for name, each in results.items() if each.get("error", 0) > EXACT} == {}


def test_a_wrapper_converts_as_its_text_model(tmp_path):
    linear = {"rope_type": "linear", "factor": 8.0}
    gemma = {
        "model_type": "gemma3/gemma3_text",
        "tokenizer": "sentencepiece",
        "settings": PUBLISHED["gemma3_text"] | {"rope_parameters": None, "rope_scaling": linear},
    }
    mistral = {"model_type": "mistral3/mistral", "settings": {"sliding_window": None}}
    wrappers = {
        "gemma": gemma,
        "gemma_as_held": gemma | {"body": "model.language_model."},
        "mistral": mistral | {"odd": True},
        "mistral_as_held": mistral | {"body": "model.language_model."},
        "mistral_with_tekken": mistral | {"tokenizer": "tekken"},
        "ministral": {"model_type": "mistral3/ministral3", "settings": PUBLISHED["ministral3"]},
    }
    for name, result in run_trials(tmp_path, wrappers).items():
        assert result.get("error", 1) < EXACT, (name, result)
        assert not [note for note in result["notes"] if "template" in note], name
        assert not result["executed"]


def test_every_type_gives_a_model_that_resembles_its_source(tmp_path):
    settings = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    results = run_trials(
        tmp_path, {name: {"model_type": "llama", "file_type": name, "settings": settings} for name in TYPES}
    )
    # By bits. Random weights magnify rounding, which about doubles with each bit lost. Unrelated logits would give 1.4.
    limits = {"32": EXACT, "16": 0.02, "8": 0.05, "6": 0.15, "5": 0.27, "4": 0.5, "3": 0.85, "2": 0.95}
    for name, result in results.items():
        assert result["error"] < limits[re.search(r"\d+", name)[0]], name


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ended_conversion_leaves_nothing(stocked, ending):
    staging = stocked.state / "models/.staging"
    with stocked.start("convert", "smol", "--quantize", "q4_0") as command:
        assert any(line.startswith("Converting") for line in command.stderr)
        command.send_signal(ending)
        assert "Traceback" not in command.stderr.read()
    assert command.returncode
    if ending is signal.SIGKILL:
        assert sum(file.lstat().st_size for file in staging.rglob("*")) < 10**7
        stocked.refusal("convert", "smol", "--name", "smol")  # Any command that locks a model sweeps up.
    assert list(staging.iterdir()) == []


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gap")
    connected = Node(folder / "connected", environment={"HF_HUB_CACHE": str(folder / "cache")})
    parts = connected.run("pull", SMOL, "-o", folder / "smol.tar", "--part-size", "100MB").stdout.splitlines()
    node = Node(folder / "state")
    node.run("import", parts[1], "--name", "smol")
    return node


def test_a_carried_and_converted_model_answers_as_the_original_does(stocked):
    answers = set()
    for name in ("smol", stocked.run("convert", "smol", "--quantize", "BF16").stdout.strip()):
        with stocked.running(name):
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            reply = stocked.client().chat.completions.create(
                model=name, messages=messages, temperature=0, max_tokens=16
            )
            answers.add((reply.choices[0].message.content, reply.usage.prompt_tokens))
            stocked.run("undeploy", name)
    ((answer, _),) = answers
    assert "Paris" in answer
