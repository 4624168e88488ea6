"""Seeded random LoRA adapters, made and saved by peft, and peft's own forward with them."""

import copy
import functools
import warnings
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from tests.parity.proof import Oracle


def linear_modules(model):
    """The last part of each name. A shared expert's keep their parent's, since peft takes `up_proj` for the experts."""
    names = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)]
    return sorted({".".join(name.split(".")[-2:]) for name in names if name != "lm_head"})


class PeftOracle(Oracle):
    """Adapts an oracle's model, and saves the adapter into `folder`. By default it changes every matrix."""

    def __init__(self, base, folder, seed=0, **options):
        self.folder = Path(folder)
        options = {"r": 4, "target_modules": linear_modules(base.model), "task_type": "CAUSAL_LM"} | options
        with warnings.catch_warnings(action="ignore"):
            self.model = get_peft_model(copy.deepcopy(base.model), LoraConfig(**options)).eval()
        generator = torch.Generator().manual_seed(seed)
        for name, tensor in self.model.named_parameters():
            if "lora_" in name and tensor.dim() == 2:
                tensor.data = torch.randn(tensor.shape, generator=generator) * 0.4 / tensor.shape[1] ** 0.5
        self.model.create_or_update_model_card = lambda folder: None  # it takes longer than all the rest
        self.model.save_pretrained(folder, save_embedding_layers=False)
        self.logits = functools.cache(self._logits)
