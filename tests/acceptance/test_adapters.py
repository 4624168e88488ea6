"""An adapter that peft trained for a real model, from its import to its export, merged and converted."""

import filecmp

import torch
from gguf import GGUFReader
from transformers import AutoTokenizer

from tests.harness import Node
from tests.models import SMOL, download
from tests.parity.proof import Oracle
from tests.parity.tiny_adapters import PeftOracle

PROMPT, TOKENS = [504, 3575, 282, 4649, 314], 8


def greedy(oracle):
    tokens = tuple(PROMPT)
    for _ in range(TOKENS):
        tokens += (int(oracle.logits(tokens)[-1].argmax()),)
    return list(tokens[len(PROMPT) :])


def test_an_imported_adapter_is_served_beside_its_base_exported_merged_and_converted(baton, tmp_path):
    node, plain = Node(tmp_path / "state", baton=baton), Oracle(download(SMOL))
    adapted = PeftOracle(plain, tmp_path / "pirate")
    base = node.run("import", download(SMOL)).stdout.strip()
    assert f"an adapter of {base}" in node.run("import", adapted.folder).stderr
    assert "is the base of pirate" in node.refusal("remove", base)

    node.run("export", "pirate", "-o", tmp_path / "out")
    files = ["adapter_config.json", "adapter_model.safetensors"]
    assert filecmp.cmpfiles(adapted.folder, tmp_path / "out", files, shallow=False)[0] == files

    assert greedy(adapted) != greedy(plain)
    with node.running(base):
        node.run("deploy", "pirate")
        for name, oracle in (("pirate", adapted), (base, plain), ("pirate", adapted)):
            reply = node.client().completions.create(model=name, prompt=PROMPT, temperature=0, max_tokens=TOKENS)
            assert reply.choices[0].text == AutoTokenizer.from_pretrained(download(SMOL)).decode(greedy(oracle))
        assert "and peft" in node.run("verify", "pirate", "--prompt-tokens", 100).stdout

    node.run("export", "pirate", "--merged", "-o", tmp_path / "merged")
    expected = {name: each.bfloat16() for name, each in adapted.model.merge_and_unload().state_dict().items()}
    merged = {name: each.bfloat16() for name, each in Oracle(tmp_path / "merged").model.state_dict().items()}
    torch.testing.assert_close(merged, expected)

    node.run("import", tmp_path / "merged", "--name", "whole")
    names = [node.run("convert", name).stdout.strip() for name in ("pirate", "whole")]
    files = [next(node.state.glob(f"models/{name}/files/*.gguf")) for name in names]
    for direct, by_hand in zip(*(GGUFReader(file).tensors for file in files), strict=True):
        assert (direct.data == by_hand.data).all()
