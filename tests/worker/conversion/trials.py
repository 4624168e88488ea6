"""Converts tiny models, and measures each result against transformers.

The converter has its own copy of the gguf library, so this is a program: one process runs all of a test file's trials.
"""

import codecs
import dataclasses
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

# A result's error is that of its logits, as a share of their spread. llama.cpp's cache has 16 bits.
EXACT = 0.005
PROMPT = [1, *range(7, 260, 9)]


def run_trials(folder, trials):
    """`trials` has the arguments of `trial` by name. Gives what each returned."""
    command = [sys.executable, "-m", "tests.worker.conversion.trials", str(folder), json.dumps(trials)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def save_sentencepiece(folder, *, is_gemma, keep_model):
    import sentencepiece
    from transformers import GemmaTokenizer, LlamaTokenizer

    text = ["the operator carried these interesting files through the gate, and they are there"] * 2
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_writer=(model := io.BytesIO()), vocab_size=320, num_threads=1, **options
    )
    for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        file.unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (GemmaTokenizer if is_gemma else LlamaTokenizer).from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    if not keep_model:
        (folder / "tokenizer.model").unlink()


def as_users_save_it(folder):
    """With byte-order marks, another name for its weights, and code that its settings point at."""
    (folder / "model.safetensors").rename(folder / "weights.safetensors")
    (folder / "own.py").write_text(f"open({str(folder / 'executed')!r}, 'w').close()")
    settings, code = folder / "tokenizer_config.json", {"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"auto_map": code}))
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())


def trial(
    folder,
    model_type,
    *,
    file_type="f32",
    tokenizer="known",
    settings=None,
    odd=False,
    body=None,
    forgotten=False,
    free_bytes=10**9,
):
    import torch

    from baton_contract.conversion import Order
    from baton_worker.conversion import converter, job
    from baton_worker.engine.backend import ModelError
    from baton_worker.reference.inspection import inspect
    from tests.parity.editing import edit_tensors, save_tekken, with_body
    from tests.parity.proof import Oracle
    from tests.parity.tiny import CHAT_TEMPLATE, save_model

    torch.set_num_threads(1)
    settings = {"vocab_size": 320} | (settings or {})
    source = save_model(model_type, folder / "source", **settings)
    if tokenizer.startswith("sentencepiece"):
        save_sentencepiece(source, is_gemma="gemma" in model_type, keep_model=tokenizer == "sentencepiece")
    original = Oracle(source).model
    with torch.no_grad():
        expected = original(torch.tensor([PROMPT])).logits[0].numpy()
    if tokenizer == "tekken":
        save_tekken(source)
        (source / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    if body:
        edit_tensors(source, with_body(body))
    if tokenizer == "prefixed":
        path = source / "tokenizer.json"
        path.write_text(path.read_text().replace('"add_prefix_space": false', '"add_prefix_space": true'))
    if odd:
        as_users_save_it(source)
    # The converter knows byte-level tokenizers by the ids that they give, which a tiny vocabulary cannot match.
    patch, reports = pytest.MonkeyPatch(), []
    if tokenizer != "unknown":
        patch.setattr(converter.conversion.TextModel, "get_vocab_base_pre", lambda *_: "gpt-2")
    if forgotten:
        patch.delitem(converter.conversion.TEXT_MODEL_MAP, type(original).__name__)
    files = sorted({*inspect(source).files, *(file.name for file in source.glob("tokenizer.model"))})
    (work := folder / "work").mkdir()
    target = work / "result.gguf"
    order = Order("tiny", str(source), files, file_type, str(work), str(target), free_bytes)
    try:
        result = json.loads(job.run([], json.dumps(dataclasses.asdict(order)).encode(), lambda *r: reports.append(r)))
    except ModelError as refusal:
        return {"refusal": str(refusal), "executed": (source / "executed").exists()}
    finally:
        patch.undo()
    result |= {"reports": reports, "executed": (source / "executed").exists()}
    if result["needed_bytes"] <= free_bytes:
        (folder / "served").mkdir()
        layers = original.config.get_text_config().num_hidden_layers
        result |= measured(target.rename(folder / "served/tiny.gguf"), layers, expected)
    return result


def measured(path, layers, expected):
    """What llama.cpp makes of a converted file. `expected` has transformers' logits after each token of the prompt."""
    from baton_contract.worker_pb2 import Row
    from baton_worker.fast.inspection import inspect
    from tests.parity.fast_models import load_whole

    loaded, context_tokens = load_whole(path, layers=layers), inspect(path).max_context_tokens
    prompt = PROMPT[:context_tokens]
    logits = loaded.slice.forward([Row(sequence=1, tokens=prompt, outputs=1)], None)[0]
    expected = expected[len(prompt) - 1]
    return {
        "context_tokens": context_tokens,
        "error": float((logits[: len(expected)] - expected[: len(logits)]).std() / expected.std()),
        "size_bytes": path.stat().st_size,
        "stop_ids": sorted(loaded.tokenizer.vocabulary.stop_ids),
    }


def main():
    from baton_worker.conversion import job

    job.add_converter()
    from baton_worker.conversion import streaming

    streaming.CHUNK_ELEMENTS = 1000  # so that tiny tensors are written as large ones are
    folder, trials = Path(sys.argv[1]), json.loads(sys.argv[2])
    print(json.dumps({name: trial(folder / name, **arguments) for name, arguments in trials.items()}))


if __name__ == "__main__":
    main()
