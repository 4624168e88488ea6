"""Reads what a sentence-transformers folder declares beside its encoder, and refuses by name what is not implemented.

Each file is parsed strictly: a setting that is not known here could change every vector.
"""

import codecs
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, ValidationError

from baton_worker.engine.backend import ModelError
from baton_worker.reference.files import is_there, opened
from baton_worker.reference.settings import CONFIG_FILE

MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
# The first that exists counts.
_ENCODER_FILES = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
]
_ANOTHER = "Use another model, or a GGUF of this one."

type Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
type _Pooled = Literal["sentence_embedding"]
type _Nothing = Annotated[dict[str, Any], Field(max_length=0)]


class _Strict(BaseModel, frozen=True, extra="forbid"):
    pass


class _Module(BaseModel):
    type: str
    path: str


class _ModelFile(BaseModel):
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _Text(_Strict, frozen=True):
    method: Literal["forward"]
    method_output_name: Literal["last_hidden_state"]


class _EncoderFile(_Strict, frozen=True):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[Literal["text"], _Text] = {}
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    unpad_inputs: bool | None = None  # a matter of speed
    model_args: _Nothing = {}
    tokenizer_args: _Nothing = {}
    config_args: _Nothing = {}


class _PoolingFile(_Strict, frozen=True):
    word_embedding_dimension: int | None = None
    embedding_dimension: int | None = None
    include_prompt: bool = True
    pooling_mode: Mode | tuple[Mode, ...] = ()
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> tuple[Mode, ...]:
        """In the order in which their vectors are joined."""
        flags: dict[Mode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        named = (self.pooling_mode,) if isinstance(self.pooling_mode, str) else self.pooling_mode
        return named or tuple(mode for mode, is_set in flags.items() if is_set)


class Normalize(_Strict, frozen=True):
    module_input_name: _Pooled = "sentence_embedding"
    module_output_name: _Pooled | None = None


class Dense(_Strict, frozen=True):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: Literal[
        "torch.nn.modules.activation.Tanh",
        "torch.nn.modules.activation.ReLU",
        "torch.nn.modules.activation.GELU",
        "torch.nn.modules.activation.Sigmoid",
        "torch.nn.modules.linear.Identity",
    ] = "torch.nn.modules.activation.Tanh"
    module_input_name: _Pooled = "sentence_embedding"
    module_output_name: _Pooled | None = None
    use_residual: Literal[False] = False


@dataclass(frozen=True)
class Declaration:
    files: tuple[str, ...]  # those that it was read from
    modes: tuple[Mode, ...]
    steps: dict[str, Dense | Normalize]  # what follows the pooling, in order, by its folder
    max_tokens: int | None
    lower_cases: bool
    prompt: str
    pools_prompt: bool
    cut_width: int | None


def read_declaration(folder: Path) -> Declaration:
    files: list[str] = []

    def read[Kind](kind: type[Kind], name: str) -> Kind:
        files.append(name)
        return _parse(kind, folder, name)

    def optional[Kind](kind: type[Kind], *names: str) -> Kind:
        return next((read(kind, name) for name in names if is_there(folder / name)), kind())

    if not is_there(folder / MODULES_FILE):
        raise ModelError(
            f"{folder} is an encoder with no {MODULES_FILE}, so nothing says how its tokens are pooled into one "
            "vector, and a guess would give wrong ones. Use a copy that sentence-transformers has saved."
        )
    pooling_folder, later = _arrange(read(list[_Module], MODULES_FILE))
    pooling = read(_PoolingFile, f"{pooling_folder}/{CONFIG_FILE}")
    if not pooling.modes:
        raise ModelError(f"{pooling_folder}/{CONFIG_FILE} turns no pooling mode on. Set the one that the model needs.")
    steps: dict[str, Dense | Normalize] = {}
    for path, kind in later.items():
        name = f"{path}/{CONFIG_FILE}"
        steps[path] = read(Dense, name) if kind == "Dense" else optional(Normalize, name)
    model, encoder = optional(_ModelFile, _MODEL_FILE), optional(_EncoderFile, *_ENCODER_FILES)
    if model.default_prompt_name not in (None, *model.prompts):
        raise ModelError(f"{_MODEL_FILE} names the prompt {model.default_prompt_name!r}, but has none of that name.")
    return Declaration(
        files=tuple(files),
        modes=pooling.modes,
        steps=steps,
        max_tokens=encoder.max_seq_length,
        lower_cases=encoder.do_lower_case,
        prompt=model.prompts.get(model.default_prompt_name or "") or "",
        pools_prompt=pooling.include_prompt,
        cut_width=model.truncate_dim,
    )


def _arrange(modules: list[_Module]) -> tuple[str, dict[str, str]]:
    """The pooling's folder, and the kind of each later module by its folder."""
    # The library has moved its classes between releases. One from elsewhere is code that comes with the model.
    kinds = [re.sub(r"^sentence_transformers\.(.*\.)?", "", module.type) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize", "Dropout"}:
        raise ModelError(
            f"{MODULES_FILE} lists {', '.join(kinds) or 'nothing'}. Baton implements Transformer, then Pooling, then "
            f"any of Dense, Normalize and Dropout. {_ANOTHER}"
        )
    if modules[0].path:
        raise ModelError(
            f"{MODULES_FILE} keeps the encoder in {modules[0].path!r}. Load the model in sentence-transformers and "
            "save it again, which puts the encoder at the top."
        )
    paths = [module.path for module in modules[1:]]
    if odd := [path for path in paths if not re.fullmatch(r"\w[\w.-]*", path) or paths.count(path) > 1]:
        raise ModelError(f"{MODULES_FILE} names {odd[0]!r}, which is not a folder of one module inside the model's.")
    return paths[0], {path: kind for path, kind in zip(paths[1:], kinds[2:], strict=True) if kind != "Dropout"}


def _parse[Kind](kind: type[Kind], folder: Path, name: str) -> Kind:
    with opened(folder / name) as file:
        text = file.read().removeprefix(codecs.BOM_UTF8)
    try:
        return TypeAdapter(kind).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise ModelError(f"{name} is damaged: {first['msg']}. Correct it, or copy it again.") from error
        problem = "Baton does not implement it" if first["type"] == "extra_forbidden" else first["msg"]
        raise ModelError(f"{name} has an unusable setting, {first['loc'][0]}: {problem}. {_ANOTHER}") from error
