"""A multimodal wrapper from its import to its answers: sliced, verified, trained, merged and converted."""

import json

import openai
import pytest
import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from baton_worker.reference.settings import read_settings
from baton_worker.reference.tokenizer import ReferenceTokenizer
from tests.agent.training.data import chat, jsonl
from tests.harness import Node
from tests.parity.editing import edit_json, save_tekken, shard
from tests.parity.proof import Oracle
from tests.parity.test_fused import save_wide
from tests.parity.tiny import save_model
from tests.worker.conversion.trials import save_sentencepiece

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def test_a_model_in_the_files_of_mistral_small_is_served_trained_and_verified(tmp_path, baton):
    folder = save_wide("mistral3/mistral", tmp_path / "small", vocab_size=267, eos_token_id=2)
    save_tekken(folder, "v11")
    shard(folder)
    for name in ("consolidated.safetensors", "params.json"):
        (folder / name).write_text("{}")
    node = Node(tmp_path / "state", baton=baton)
    node.run("import", folder, "--name", "small")
    with node.running():
        node.run("deploy", "small", "--slices", 2, "--context", 512)
        client, messages = node.client(), [{"role": "user", "content": "ab"}]
        reply = client.chat.completions.create(
            model="small", messages=messages, temperature=0, max_tokens=1, logprobs=True
        )
        expected = torch.tensor(Oracle(folder).logits((1, 3, 266, 4))[-1]).log_softmax(-1).max()
        assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(expected.item(), abs=1e-4)
        with pytest.raises(openai.BadRequestError, match="stands for an image"):
            client.completions.create(model="small", prompt="Describe [IMG]")
        node.run("verify", "small")

        (examples := tmp_path / "examples.jsonl").write_bytes(jsonl(chat(f"q{n}", "yes") for n in range(8)))
        node.run("train", "small", examples, "--name", "tuned", "--epochs", 1)
        node.run("deploy", "tuned")
        assert client.chat.completions.create(model="tuned", messages=messages, max_tokens=1).usage.prompt_tokens == 4
    node.run("export", "tuned", "--merged", "-o", tmp_path / "merged")
    node.run("import", tmp_path / "merged")


def test_a_model_in_the_files_of_gemma_keeps_its_processors_template_as_a_gguf(tmp_path, baton):
    settings = {"vocab_size": 328, "query_pre_attn_scalar": 16, "attn_logit_softcapping": None}
    folder = save_wide("gemma3/gemma3_text", tmp_path / "gemma", **settings)
    save_sentencepiece(folder, is_gemma=True, keep_model=True)
    edit_json(folder / "tokenizer_config.json", bos_token="<s>")
    template = "{{ bos_token }}{% for message in messages %}{{ message.content[0].text }}{% endfor %}"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    node = Node(tmp_path / "state", baton=baton)
    node.run("import", folder)
    converted = node.run("convert", "gemma", "--quantize", "f32").stdout.strip()
    with node.running():
        replies = []
        for name in ("gemma", converted):
            node.run("deploy", name, "--slices", 2, "--context", 512)
            messages = [{"role": "user", "content": "the operator carried these files"}]
            replies.append(
                node.client().chat.completions.create(model=name, messages=messages, temperature=0, max_tokens=1)
            )
    assert replies[0].usage.prompt_tokens == replies[1].usage.prompt_tokens > 5
    assert replies[0].choices[0].message.content == replies[1].choices[0].message.content


def test_mistral_smalls_words_are_split_as_in_training(tmp_path):
    """The published rule keeps "aB" together, and the trained one parts it. Only a vocabulary this large is mended."""
    folder = save_model("mistral3/mistral", tmp_path)
    edit_json(folder / "config.json", transformers_version="4.50.0.dev0")
    spellings = ["a", "B", "aB", *(f"word{number}" for number in range(100_000))]
    published = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, [("a", "B")]))
    published.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    published.save(str(folder / "tokenizer.json"))
    assert published.encode("aB").ids == [2]
    tokenizer = ReferenceTokenizer(folder, read_settings(folder).config)
    assert tokenizer.encode("aB", parse_special=False, add_special=False) == [0, 1]
