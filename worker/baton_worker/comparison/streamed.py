"""transformers' own forward in float32, over a model that holds no weights: each is read when used, and dropped."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from baton_contract.comparison import Arithmetic, Question, Scores
from baton_contract.jobs import Progress
from baton_worker.comparison.logprobs import summarise
from baton_worker.comparison.stored import Fused, Whole, find_parameters
from baton_worker.reference.wrappers import VISION_MODULES, WRAPPERS

# A head alone can take 5 GB in float32, so a plain matrix is multiplied this many numbers at a time.
BLOCK_NUMBERS = 1 << 23


def score(folder: Path, question: Question, progress: Progress, adapter: Path | None = None) -> Scores:
    progress("Starting transformers", 0, 0)
    torch.set_num_threads(question.threads)
    model, libraries = _streaming_model(folder), f"transformers {transformers.__version__}"
    if adapter:
        import peft

        model.hf_device_map = {"": "cpu"}  # or peft would ask a parameter, and none is left
        model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").get_base_model()
        libraries += f" and peft {peft.__version__}"
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    counter, total = itertools.count(1), len(layers) * len(question.prompts)
    for layer in layers:
        layer.register_forward_hook(lambda *_: progress("Computing with transformers", next(counter), total))

    @torch.inference_mode()
    def forward(prompt: list[int], answer: list[int]) -> list[list[float]]:
        output = model(torch.tensor([prompt + answer[:-1]]), use_cache=False, logits_to_keep=len(answer))
        return summarise(output.logits[0].numpy(), answer, question.top_count)

    tasks = [partial(forward, *pair) for pair in zip(question.prompts, question.answers, strict=True)]
    return Scores(
        oracle=f"{libraries} in float32",
        arithmetic=Arithmetic.FLOAT32,
        has_experts=any(name.endswith(".experts") for name, _ in model.named_modules()),
        window_tokens=getattr(model.config.get_text_config(), "sliding_window", None),
        logprobs=_in_step(layers, tasks),
    )


def _in_step[Result](layers: list[Any], tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Runs forwards in turn, a layer each, so that the disk is passed over once and no sequence needs padding."""
    turn, meeting = threading.Lock(), threading.Barrier(len(tasks))

    def wait_for_the_others(*_: object) -> None:
        turn.release()
        try:
            meeting.wait()
        finally:
            turn.acquire()

    def run(task: Callable[[], Result]) -> Result:
        with turn:
            try:
                return task()
            except BaseException:
                meeting.abort()
                raise

    for layer in layers:
        layer.register_forward_pre_hook(wait_for_the_others)
    with ThreadPoolExecutor(len(tasks)) as threads:
        outcomes = [threads.submit(run, task) for task in tasks]
    for outcome in outcomes:
        if (error := outcome.exception()) and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [outcome.result() for outcome in outcomes]


def _streaming_model(folder: Path) -> Any:
    options = {"trust_remote_code": False, "attn_implementation": "eager", "experts_implementation": "eager"}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    is_wrapper = config.model_type in WRAPPERS
    auto: Any = transformers.AutoModelForImageTextToText if is_wrapper else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config, dtype=torch.float32, **options)
    for name in VISION_MODULES if is_wrapper else ():
        delattr(model.model, name)
    parameters = find_parameters(model, folder)
    for name, module in model.named_modules():
        _compute_buffers(model, module)
        own = {attribute: parameters[f"{name}.{attribute}"] for attribute in _stored_attributes(module)}
        if own:
            _stream(module, own, is_experts=name.endswith(".experts"))
    return model.eval()


def _stored_attributes(module: nn.Module) -> Iterator[str]:
    held = itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    return (attribute for attribute, _ in held if attribute not in module._non_persistent_buffers_set)


def _compute_buffers(model: Any, module: nn.Module) -> None:
    """Rotary frequencies and the like are in no file. `from_pretrained` makes them in this way too."""
    for attribute in module._non_persistent_buffers_set:
        setattr(module, attribute, torch.empty_like(getattr(module, attribute), device="cpu"))
    if module._non_persistent_buffers_set:
        model._init_weights(module)


def _stream(module: nn.Module, own: dict[str, Any], *, is_experts: bool) -> None:
    # Other modules ask a weight for its type and device. One that computed with this would give no number at all.
    absent = {attribute: torch.tensor(torch.nan).expand(getattr(module, attribute).shape) for attribute in own}
    for attribute in own:
        delattr(module, attribute)
    vars(module).update(absent)
    if is_experts:  # their forward only ever takes one expert's matrix, by its index
        vars(module).update(own)
    elif type(module) is nn.Linear:
        vars(module)["forward"] = partial(_linear, own["weight"], own.get("bias"))
    else:
        is_table = isinstance(module, nn.Embedding)
        module.register_forward_pre_hook(partial(_read_used_rows if is_table else _read_all, own))
        module.register_forward_hook(lambda *_: vars(module).update(absent))


def _read_all(own: dict[str, Whole], module: nn.Module, inputs: object) -> None:
    vars(module).update({attribute: stored.rows() for attribute, stored in own.items()})


def _read_used_rows(own: dict[str, Whole | Fused], module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Gives an embedding a table of only the tokens at hand, and their places in it."""
    tokens, places = inputs[0].unique(return_inverse=True)  # type: ignore[no-untyped-call]
    vars(module).update(weight=torch.stack([own["weight"][token] for token in tokens]), padding_idx=None)
    return places  # type: ignore[no-any-return]


def _linear(weight: Whole, bias: Whole | None, x: Tensor) -> Tensor:
    height, width = weight.stored.shape
    step = max(1, BLOCK_NUMBERS // width)
    result = x.new_empty((*x.shape[:-1], height))
    for first in range(0, height, step):
        result[..., first : first + step] = nn.functional.linear(x, weight.rows(first, first + step))
    return result if bias is None else result.add_(bias.rows())
