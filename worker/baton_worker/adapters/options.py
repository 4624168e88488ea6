"""Reads adapter_config.json, and refuses by name whatever would not be computed as peft does."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton_worker.engine.backend import ModelError
from baton_worker.reference.files import read_json

CONFIG_FILE = "adapter_config.json"
MAX_RANK = 1024
MERGE_IT = "Merge the adapter into its model with peft (`merge_and_unload`), and import the result."

# These say which modules have tensors, and the import checks that they do.
SELECTORS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern")
_CHECKED = ("peft_type", "task_type", "init_lora_weights")
_COMPUTED = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# Notes, settings of training, and details of options that are refused. peft itself overrules fan_in_fan_out by the
# kind of module.
_WITHOUT_EFFECT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "fan_in_fan_out", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
)
# Any other option is off only if it is null or false: peft fills an empty sub-config with defaults.
_OFF = {"bias": "none", "loftq_config": {}, "modules_to_save": [], "target_parameters": []}
_EFFECTS = {
    "use_dora": "makes it DoRA, and rescales each matrix",
    "bias": "trains the model's own biases",
    "lora_bias": "adds a bias to each update",
    "modules_to_save": "replaces whole modules",
    "target_parameters": "adapts experts or routers",
    "trainable_token_indices": "trains rows of the embedding",
    "layer_replication": "repeats layers",
    "alora_invocation_tokens": "makes it activated LoRA, which applies only after certain tokens",
}
# The others, such as PiSSA, OLoRA, CorDA and LoftQ, also change the model's own weights, or may.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")


@dataclass(frozen=True)
class Options:
    written: dict[str, Any]

    @property
    def base_hint(self) -> str:
        return str(self.written.get("base_model_name_or_path") or "").encode(errors="replace").decode()[:500]

    def rank(self, module: str) -> int:
        rank = self._for(module, "r", "rank_pattern")
        if not isinstance(rank, int) or not 1 <= rank <= MAX_RANK:
            raise ModelError(f"{CONFIG_FILE} gives {module} the rank {rank!r}. It must be from 1 to {MAX_RANK}.")
        return rank

    def scale(self, module: str) -> float:
        alpha, rank = self._for(module, "lora_alpha", "alpha_pattern"), self.rank(module)
        if not isinstance(alpha, int | float) or not abs(alpha) < 1e30:
            raise ModelError(f"{CONFIG_FILE} gives {module} the lora_alpha {alpha!r}. It must be a finite number.")
        return alpha / (math.sqrt(rank) if self.written.get("use_rslora") else rank)

    def _for(self, module: str, key: str, patterns: str) -> object:
        """The first pattern that matches the end of the module's name counts. peft's default is 8 for both keys."""
        try:
            for pattern, value in (self.written.get(patterns) or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
        except (re.error, AttributeError) as error:
            raise ModelError(f"{CONFIG_FILE} has an invalid {patterns} ({error}). Correct it.") from error
        return self.written.get(key, 8)


def read_options(folder: Path) -> Options:
    written = read_json(folder / CONFIG_FILE)
    if (kind := written.get("peft_type")) != "LORA":
        raise ModelError(f"{CONFIG_FILE} has the peft_type {kind!r}, and Baton serves only LORA. {MERGE_IT}")
    if (task := written.get("task_type")) not in (None, "CAUSAL_LM"):
        raise ModelError(f"{CONFIG_FILE} has the task_type {task!r}. Use an adapter that writes text (CAUSAL_LM).")
    if (start := written.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ModelError(
            f"{CONFIG_FILE} has init_lora_weights {start!r}, so it may have been trained on altered weights. Have peft "
            "save it as plain LoRA (`path_initial_model_for_weight_conversion`), or merge it there and import that."
        )
    for key, value in written.items():
        is_off = value is None or value is False or value == _OFF.get(key)
        if not is_off and key not in (*_CHECKED, *_COMPUTED, *SELECTORS, *_WITHOUT_EFFECT):
            effect = f", which {_EFFECTS[key]}" if key in _EFFECTS else ""
            raise ModelError(f"{CONFIG_FILE} sets {key!r}{effect}. Baton does not compute that. {MERGE_IT}")
    return Options(written)
