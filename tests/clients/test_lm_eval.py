"""The harness's own command scores local tasks twice: through the API, and with its transformers backend."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from tests.models import SMOL, download

QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Rome"]),
    ("Water freezes at zero degrees", ["Celsius", "north"]),
    ("One, two, three,", ["four, five, six", "green"]),
    ("Der Bär läuft über die", ["Straße", "猫 🙂"]),
    ("def add(a, b):\n    return", ["a + b", "import"]),
    ("A long day. " * 70 + "A long", ["day.", "night."]),  # more than one step
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 6, "do_sample": False},
    },
}
# Float32 sums of up to 300 logprobs, added up in different orders.
TOLERANCE = {"abs": 1e-3, "rel": 1e-5}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    data = folder / "questions.jsonl"
    data.write_text("".join(f"{json.dumps({'text': text, 'choices': choices})}\n" for text, choices in QUESTIONS))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": "text"} | shared | task))

    def run(model, *options, key=""):
        """For each task, each document's responses."""
        output = tmp_path_factory.mktemp("results")
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(output / "home")}
        command = [sys.executable, "-m", "lm_eval", "run", "--model", model, *options, "--log_samples"]
        command += ["--tasks", *(folder / f"{name}.yaml" for name in TASKS), "--output_path", output]
        subprocess.run(command, env=os.environ | offline | {"OPENAI_API_KEY": key}, check=True)
        samples = {name: next(output.glob(f"*/samples_{name}_*")).read_text().splitlines() for name in TASKS}
        return {
            name: [each for line in lines for each in json.loads(line)["filtered_resps"]]
            for name, lines in samples.items()
        }

    return run


def test_local_completions_scores_as_the_transformers_backend_does(node, evaluate):
    address = f"model=model,base_url={node.url}/v1/completions,auth_token={node.key}"
    ours = evaluate("local-completions", "--model_args", address, "--batch_size", "4", key=node.key)
    # A softmax in float32 loses the tail beside a near-certain token, which adds up over a long text.
    arithmetic = "dtype=float32,softmax_dtype=float64"
    theirs = evaluate("hf", "--model_args", f"pretrained={download(SMOL)},{arithmetic}", "--device", "cpu")

    def scores(results):
        return [float(score) for score in (*(score for score, _ in results["choose"]), *results["perplexity"])]

    def greedy(results):
        return [str(is_greedy) for _, is_greedy in results["choose"]]

    assert len(scores(ours)) == sum(len(choices) + 1 for _, choices in QUESTIONS)
    print("The largest difference:", max(abs(a - b) for a, b in zip(scores(ours), scores(theirs), strict=True)))
    assert scores(ours) == pytest.approx(scores(theirs), **TOLERANCE)
    assert greedy(ours) == greedy(theirs) and set(greedy(ours)) == {"True", "False"}
    assert ours["write"] == theirs["write"]
