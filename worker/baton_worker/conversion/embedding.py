"""What a GGUF can keep of a sentence-transformers model. The converter reads its pooling, and passes over the rest."""

from baton_worker.engine.backend import ModelError
from baton_worker.fast.embedding import MAX_TOKENS_KEY, NORMALISES_KEY, PROMPT_KEY
from baton_worker.reference.embedding.outline import Outline

type Keys = dict[str, bool | int | str]


def embedding_keys(outline: Outline) -> Keys:
    """Refuses a model whose GGUF would give other vectors."""
    declaration, activation = outline.declaration, getattr(outline.config, outline.family.activation)
    lost = {
        "its Dense layers": bool(outline.dense),
        f"its pooling ({', '.join(declaration.modes)})": declaration.modes not in (("mean",), ("cls",), ("lasttoken",)),
        "include_prompt": bool(declaration.prompt) and not declaration.pools_prompt,
        "truncate_dim": outline.width < outline.config.hidden_size,
        f"its activation ({activation})": not activation.startswith("gelu"),
    }
    if names := [name for name, is_lost in lost.items() if is_lost]:
        raise ModelError(
            f"A GGUF of this model would lose {' and '.join(names)}, and so give other vectors. Serve the safetensors "
            "model as it is."
        )
    keys: Keys = {NORMALISES_KEY: bool(declaration.steps), MAX_TOKENS_KEY: outline.max_tokens}
    return keys | ({PROMPT_KEY: declaration.prompt} if declaration.prompt else {})
