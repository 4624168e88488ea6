"""Models that put a vision tower beside a text model. Given text alone, such a wrapper only hands on to that model."""

import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Wrapper:
    text_types: tuple[str, ...]  # the first is meant if `text_config` names none
    # Settings of the text model that only its own head would apply, and the wrapper's does not.
    overridden: dict[str, object] = field(default_factory=dict)


WRAPPERS = {
    "gemma3": Wrapper(("gemma3_text",), overridden={"final_logit_softcapping": None}),
    "mistral3": Wrapper(("mistral", "ministral3")),
}
TEXT_CONFIG = "text_config"
# Attributes of a wrapper's body that text never reaches.
VISION_MODULES = ("vision_tower", "multi_modal_projector")

_BODY = "model.language_model."
# The text model's body in files: as published, as transformers holds it, and as it saves one that it did not load.
_STORED_BODIES = ("language_model.model.", _BODY, "language_model.")
STORED_BODY = "|".join(map(re.escape, _STORED_BODIES))


def wrapped_name(name: str) -> str:
    """What a wrapper calls a module of its text model."""
    return re.sub(r"^model\.", _BODY, name)


def stored_names(name: str) -> list[str]:
    """What files may call a wrapper's tensor, the published name first."""
    if name.startswith(_BODY):
        return [body + name.removeprefix(_BODY) for body in _STORED_BODIES]
    return [f"language_model.{name}", name]


def adapted_name(key: str) -> str | None:
    """An adapter's tensor as peft names it today. None if it changes only what becomes of an image."""
    if re.match(rf"base_model\.model\.(model\.)?({'|'.join(VISION_MODULES)})\.", key):
        return None
    return re.sub(r"^(base_model\.model\.)language_model\.model\.", rf"\1{_BODY}", key)
