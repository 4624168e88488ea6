"""Changes a saved model into the other forms in which models are published."""

import base64
import json
import re

from safetensors.torch import load_file, save_file


def edit_json(path, *removed, **changed):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(content | changed, indent=2))


def edit_tensors(folder, edit):
    """`edit` takes the tensors by name, and returns those to save."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    # A new file, since an earlier load may still map the old one.
    path.unlink()
    save_file(edit(tensors), path, metadata={"format": "pt"})


def without(name):
    def edit(tensors):
        del tensors[name]
        return tensors

    return edit


def with_body(prefix):
    """Names a wrapper's text model otherwise than published files do."""

    def rename(name):
        return re.sub(r"^language_model\.model\.", prefix, name).replace("language_model.lm_head", "lm_head")

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def save_tekken(folder, version="v3"):
    """Mistral's own format in place of the tokenizer and its template: ten control tokens, every byte, and "ab"."""
    for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        file.unlink()
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[IMG]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    sizes = {"default_vocab_size": 267, "default_num_special_tokens": 10}
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\s+|.", "version": version, **sizes},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": each} for rank, each in enumerate(controls)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))


def shard(folder, count=3):
    """Deal the tensors out to `count` files with an index, and return the files' names."""
    tensors = load_file(folder / "model.safetensors")
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    homes = {tensor: names[index % count] for index, tensor in enumerate(tensors)}
    for name in names:
        held = {key: tensor for key, tensor in tensors.items() if homes[key] == name}
        save_file(held, folder / name, metadata={"format": "pt"})
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return names
