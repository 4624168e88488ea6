"""Tiny seeded random models of every architecture, saved as transformers saves real ones and servable as they are."""

import copy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

logging.disable_progress_bar()

CONTROL_TOKENS = ["<|pad|>", "<|bos|>", "<|eos|>", "<|turn|>", "<|end|>"]
PAD_ID, BOS_ID, EOS_ID, TURN_ID, END_ID = range(len(CONTROL_TOKENS))
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("o", "n"), ("Ċ", "Ċ")]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": 272,  # three more than the tokenizer has, since real embeddings are often padded
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": PAD_ID,
    "bos_token_id": BOS_ID,
    "eos_token_id": [EOS_ID, END_ID],
}

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"sliding_window": 7}
MIXED = {**WINDOW, "layer_types": [SLIDING, FULL, FULL, SLIDING]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "mlp_only_layers": [1]}
GRANITE = {"embedding_multiplier": 2.5, "logits_scaling": 1.5, "residual_multiplier": 0.7, "attention_multiplier": 0.2}
GEMMA = {**MIXED, "head_dim": 16, "query_pre_attn_scalar": 40, "final_logit_softcapping": 9.0}
YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 32.0, "original_max_position_embeddings": 16}
TWO_ROTARIES = {"rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 70.0}, FULL: YARN}}

# Whatever an architecture can scale, window or cap is given a value that shows in the logits of a short prompt.
SETTINGS = {
    "llama": {},
    "mistral": WINDOW,
    "mixtral": {**WINDOW, **EXPERTS},
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen2_moe": {**MIXED, **QWEN_EXPERTS, "use_sliding_window": True, "shared_expert_intermediate_size": 40},
    "qwen3": {**MIXED, "use_sliding_window": True, "head_dim": 16},
    "qwen3_moe": {**WINDOW, **QWEN_EXPERTS, "use_sliding_window": True, "norm_topk_prob": True},
    "gemma": {"head_dim": 16},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**GEMMA, **TWO_ROTARIES, "attn_logit_softcapping": 2.0},
    "granite": GRANITE,
    "granitemoe": {**GRANITE, **EXPERTS},
    "cohere": {"logit_scale": 0.6, "use_qk_norm": True},
    "cohere2": {**MIXED, "logit_scale": 0.6},
    "phi": {"qk_layernorm": True},
    "phi3": {**WINDOW, "partial_rotary_factor": 0.5},
    "olmo": {"clip_qkv": 1.5},
    "olmo2": {},
    "olmo3": {**MIXED, **TWO_ROTARIES},
    "olmoe": {**WINDOW, "num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 1.5},
    "stablelm": {"partial_rotary_factor": 0.5, "qk_layernorm": True, "use_qkv_bias": True},
    "starcoder2": WINDOW,
    "smollm3": {**MIXED, "use_sliding_window": True, "no_rope_layers": [1, 1, 0, 1]},
    "glm4": {"head_dim": 16},
    "gpt_oss": {**MIXED, **EXPERTS, "head_dim": 16, "swiglu_limit": 1.5, "rope_parameters": YARN},
    "gpt_neox": {"rotary_pct": 0.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "falcon": {},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "moe_intermediate_size": 24,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 2,
        "topk_group": 1,
        "routed_scaling_factor": 1.5,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 12,
        "v_head_dim": 14,
        "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
    },
    "exaone4": MIXED,
    "ministral3": {**WINDOW, "head_dim": 16, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.3}},
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 4,
}


def auto_class(config):
    return AutoModelForImageTextToText if "vision_config" in config.sub_configs else AutoModelForCausalLM


def save_model(model_type, folder, **config_overrides):
    """Write a model into `folder`, and return that. The override `dtype` chooses the weights' type.

    The type "gemma3/gemma3_text" is that text model in that wrapper.
    """
    wrapper, _, model_type = model_type.rpartition("/")
    settings = {"dtype": torch.bfloat16, **COMMON, **SETTINGS[model_type], **config_overrides}
    config = AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    if wrapper:
        shared = {"dtype": config.dtype, "tie_word_embeddings": config.tie_word_embeddings}
        config = AutoConfig.for_model(wrapper, text_config=config, vision_config=dict(VISION), **shared)
    model = auto_class(config).from_config(config)
    randomise(model)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return Path(folder)


@torch.no_grad()
def randomise(model):
    """Replace transformers' initial values, under which biases are zero, norms are one and layers barely matter."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        module = model.get_submodule(name.rpartition(".")[0])
        values = torch.randn(tensor.shape, generator=generator)
        if isinstance(module, torch.nn.Embedding) or name == "lm_head.weight":
            values *= 2 / tensor.shape[1] ** 0.5
        elif "Norm" in type(module).__name__ and name.endswith("weight"):
            # Gemma's norms add the one themselves.
            values = values * 0.2 + (0 if "Gemma" in type(module).__name__ else 1)
        elif name.endswith("bias"):
            values *= 0.2
        elif tensor.dim() > 1:
            inputs_first = isinstance(module, Conv1D) or type(module).__name__ == "GptOssExperts"
            values /= tensor.shape[-2 if inputs_first else -1] ** 0.5
        tensor.copy_(values)


def save_tokenizer(folder):
    """A byte-level tokenizer that begins each text with a beginning token, as its chat template does too."""
    spellings = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({spelling: token for token, spelling in enumerate(spellings)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<|bos|> $A", special_tokens=[("<|bos|>", BOS_ID)])
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|bos|>",
        eos_token="<|eos|>",
        pad_token="<|pad|>",
        unk_token=None,
        chat_template=CHAT_TEMPLATE,
    ).save_pretrained(folder)
