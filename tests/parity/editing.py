"""Changes a saved model into the other forms in which models are published."""

import json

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
