"""Tiny sentence-transformers folders with random weights."""

import json
import string

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from tests.parity.tiny import randomise

WIDTH, POSITIONS = 48, 160
START, PADDING, END = 0, 1, 2
_CONTROLS = ["<s>", "<pad>", "</s>", "<unk>"]
_SPELLINGS = [*_CONTROLS, *string.ascii_letters, *(f"##{letter}" for letter in string.ascii_letters), ":", "."]
TOKEN_COUNT = len(_SPELLINGS)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def save_encoder(folder, model_type="bert", *, pooling="mean", steps=("Normalize",), kind=AutoModel, **settings):
    """Returns the encoder, in float32. `pooling` is a mode, or its whole file."""
    settings = {
        "vocab_size": TOKEN_COUNT,
        "hidden_size": WIDTH,
        "num_attention_heads": 3,
        "num_hidden_layers": 2,
        "hidden_dim" if model_type == "distilbert" else "intermediate_size": 72,
        "max_position_embeddings": POSITIONS,
        "pad_token_id": PADDING,
        "dtype": torch.float32,
    } | settings
    model = kind.from_config(AutoConfig.for_model(model_type, **settings), attn_implementation="eager").eval()
    randomise(model)
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    kinds = ["Transformer", "Pooling", *steps]
    modules = [
        {"idx": index, "path": f"{index}_{name}" if index else "", "type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(kinds)
    ]
    write_json(folder / "modules.json", [module | {"name": str(module["idx"])} for module in modules])
    pooling = {"pooling_mode": pooling} if isinstance(pooling, str) else pooling
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH} | pooling)
    return model.base_model.float()


def save_dense(folder, in_features, out_features, **settings):
    """Returns its weight and bias."""
    generator = torch.Generator().manual_seed(out_features)
    weight = torch.randn(out_features, in_features, generator=generator) / in_features**0.5
    bias = torch.randn(out_features, generator=generator)
    write_json(folder / "config.json", {"in_features": in_features, "out_features": out_features} | settings)
    tensors = {"linear.weight": weight} | ({"linear.bias": bias} if settings.get("bias", True) else {})
    save_file(tensors, folder / "model.safetensors")
    return weight, bias


def _save_tokenizer(folder):
    """A token for each letter, in either case."""
    vocabulary = {spelling: token for token, spelling in enumerate(_SPELLINGS)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", END), ("<s>", START))
    tokenizer.add_special_tokens(_CONTROLS)
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
