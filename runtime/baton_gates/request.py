"""Gate: the installed agent serves a model in three slices, and answers over HTTP as transformers does."""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch
import transformers

from tests.parity.tiny import save_model

SLICES = 3
MESSAGES = [{"role": "user", "content": "Pass the baton on."}]
ANSWER_TOKENS = 16
# Twice the parity tests' bound on a logit, since a logprob is a logit less their log-sum.
LOGPROB_TOLERANCE = 2e-4
START_LIMIT_S = 600


def expected_answer(folder: Path) -> tuple[str, list[float]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(
        **prompt, do_sample=False, max_new_tokens=ANSWER_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    text = tokenizer.decode(output.sequences[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    return text, [logits.log_softmax(-1).max().item() for logits in output.logits]


def served_answer(baton: str, folder: Path) -> tuple[str, list[float]]:
    with subprocess.Popen([baton, "serve", folder, f"--slices={SLICES}", "--listen=127.0.0.1:0"]) as node:
        try:
            status = _wait_until_ready(baton, node)
            [deployment] = status["deployments"]
            if len({part["pid"] for part in deployment["slices"]}) != SLICES:
                sys.exit(f"The model is not in {SLICES} workers: {deployment}")
            choice = _ask(status["url"], subprocess.check_output([baton, "key"], text=True).strip(), deployment["name"])
        finally:
            node.terminate()
    return choice["message"]["content"], [token["logprob"] for token in choice["logprobs"]["content"]]


def _wait_until_ready(baton: str, node: subprocess.Popen[bytes]) -> Any:
    deadline_s = time.monotonic() + START_LIMIT_S
    while node.poll() is None and time.monotonic() < deadline_s:
        asked = subprocess.run([baton, "status", "--json"], capture_output=True, check=False)
        if asked.returncode == 0 and [each["state"] for each in json.loads(asked.stdout)["deployments"]] == ["ready"]:
            return json.loads(asked.stdout)
        time.sleep(1)
    sys.exit("The node did not come to serve the model. Its output is above.")


def _ask(url: str, key: str, model: str) -> Any:
    body = {"model": model, "messages": MESSAGES, "temperature": 0, "max_tokens": ANSWER_TOKENS, "logprobs": True}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BATON_STATE"] = f"{scratch}/state"
        # Granite scales its embeddings on the first slice and its logits on the last. Only logprobs show the second.
        folder = save_model("granite", Path(scratch, "granite"))
        expected_text, expected_logprobs = expected_answer(folder)
        text, logprobs = served_answer(sys.argv[1], folder)
    if text != expected_text:
        sys.exit(f"Baton answered {text!r}, and transformers {expected_text!r}")
    torch.testing.assert_close(logprobs, expected_logprobs, atol=LOGPROB_TOLERANCE, rtol=0)
    print(f"{len(logprobs)} tokens through {SLICES} slices equal transformers'")


if __name__ == "__main__":
    main()
