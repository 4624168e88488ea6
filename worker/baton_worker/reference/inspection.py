"""Describes a safetensors model to the agent, or says why it cannot be served. No weights are read."""

from pathlib import Path

from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, MAX_STEP_TOKENS, Manifest
from baton_worker.engine.backend import ModelError
from baton_worker.reference import work
from baton_worker.reference.checkpoint import INDEX_FILE, SUFFIX, read_checkpoint
from baton_worker.reference.embedding import inspection as embedding
from baton_worker.reference.embedding.outline import is_embedding_model
from baton_worker.reference.files import is_there
from baton_worker.reference.footprint import estimate
from baton_worker.reference.parts import common_part, own_part
from baton_worker.reference.settings import CONFIG_FILE, read_settings
from baton_worker.reference.skeleton import build_skeleton
from baton_worker.reference.tokenizer import ReferenceTokenizer, tokenizer_files
from baton_worker.training.sizes import training_sizes

_CONSOLIDATED = "consolidated.safetensors"
# Room for this many tokens and merges is always planned, so that a config alone gives the same plan as the whole model.
# Llama 3 has 3.18, the most met.
_USUAL_ENTRIES_PER_TOKEN = 3.2


def inspect(path: Path) -> Manifest:
    """`path` is a model's folder, or its config, its index or one of its weights files."""
    folder, chosen = _locate(path)
    if is_there(folder / "params.json") and (chosen == _CONSOLIDATED or not is_there(folder / CONFIG_FILE)):
        raise ModelError(
            f"params.json and {_CONSOLIDATED} are the publisher's own format, which Baton does not read. "
            f"Give a folder that has {CONFIG_FILE} and the weights in Hugging Face's format, or a GGUF."
        )
    if is_embedding_model(folder):
        return embedding.inspect(folder, chosen)
    settings = read_settings(folder)
    checkpoint = read_checkpoint(folder, chosen)
    model = build_skeleton(settings, checkpoint)
    tokenizer = ReferenceTokenizer(folder, settings.config)
    entries = max(tokenizer.count_entries(), round(_USUAL_ENTRIES_PER_TOKEN * settings.config.vocab_size))
    return Manifest(
        format=FORMAT_SAFETENSORS,
        architecture=settings.wrapper or settings.config.model_type,
        files=sorted([CONFIG_FILE, *checkpoint.files, *tokenizer_files(folder)]),
        max_context_tokens=settings.max_context_tokens,
        has_chat_template=tokenizer.vocabulary.chat_template is not None,
        cpu=estimate(model, entries, on_card=False),
        cuda=estimate(model, entries, on_card=True),
        max_parallel=MAX_STEP_TOKENS,
        common_part=common_part(folder, checkpoint),
        layer_parts=[own_part(folder, model, range(layer, layer + 1)) for layer in range(len(model.layers))],
        training=training_sizes(model),
        layer_work=work.of_layers(model),
        head_work=work.of_head(model),
    )


def _locate(path: Path) -> tuple[Path, str | None]:
    """The model's folder, and the weights file that was asked for, if one was."""
    if path.is_dir():
        return path, None
    if not path.exists():
        raise ModelError(f"{path} does not exist. Give the folder that holds the model's {CONFIG_FILE}.")
    if path.suffix.lower() == SUFFIX:
        return path.parent, path.name
    if path.name in (CONFIG_FILE, INDEX_FILE):
        return path.parent, None
    raise ModelError(
        f"{path.name} is neither safetensors nor GGUF, and pickle weights are never opened. "
        f"Give a GGUF file, or a folder that holds {CONFIG_FILE} and {SUFFIX} files."
    )
