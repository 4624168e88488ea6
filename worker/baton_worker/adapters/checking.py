"""What is checked once, when an adapter that was trained elsewhere is imported."""

import re
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

from peft.tuners.tuners_utils import check_target_module_exists

from baton_worker.adapters.fitting import OTHER_BASE, adaptable, fit, read_update, skeleton_of
from baton_worker.adapters.options import CONFIG_FILE, MERGE_IT, SELECTORS, Options
from baton_worker.adapters.reading import WEIGHTS_FILE, Adapter
from baton_worker.engine.backend import ModelError
from baton_worker.reference.files import is_there, opened, read_json
from baton_worker.reference.tokenizer import processor_template

_TEMPLATE_FILE, _TOKENIZER_FILE = "chat_template.jinja", "tokenizer_config.json"


def check(adapter: Adapter, folder: Path, base: Path) -> None:
    model = skeleton_of(base)
    fit(adapter, model)
    modules = adaptable(model)
    selected, changed = _selected(adapter.options, modules), {change.module for change in adapter.changes}
    if ignored := changed - selected:
        raise ModelError(
            f"{WEIGHTS_FILE} changes {min(ignored)}, which {CONFIG_FILE} does not target, so peft would leave it out. "
            "Use the config that was saved with these weights."
        )
    if lacking := selected - changed:
        raise ModelError(f"{CONFIG_FILE} targets {min(lacking)}, for which {WEIGHTS_FILE} has nothing. {OTHER_BASE}")
    for change in adapter.changes:
        read_update(change)
    if (template := _template(folder)) and template != _template(base):
        raise ModelError(
            f"The adapter comes with a chat template, in {_TEMPLATE_FILE} or {_TOKENIZER_FILE}, that is not its base "
            f"model's, and Baton serves an adapter with the base's. {MERGE_IT} Or, if it was trained with the base's "
            f"template, import a folder that holds only {CONFIG_FILE} and {WEIGHTS_FILE}."
        )


def _selected(options: Options, modules: Iterable[str]) -> set[str]:
    """The modules that peft would adapt."""
    config = SimpleNamespace(target_parameters=None, **{key: options.written.get(key) for key in SELECTORS})
    if config.target_modules == "all-linear":
        config.target_modules = ".*"
    try:
        return {module for module in modules if check_target_module_exists(config, module)}
    except (re.error, TypeError) as error:
        raise ModelError(f"{CONFIG_FILE} has no valid target_modules ({error}). Correct it.") from error


def _template(folder: Path) -> str:
    """The default one, without what differs between two savings of it."""
    text: object
    if is_there(folder / _TEMPLATE_FILE):
        with opened(folder / _TEMPLATE_FILE) as file:
            text = file.read().decode("utf-8-sig", "replace")
    else:
        text = read_json(folder / _TOKENIZER_FILE).get("chat_template") if is_there(folder / _TOKENIZER_FILE) else ""
    if isinstance(text, list):
        text = next(
            (each.get("template") for each in text if isinstance(each, dict) and each.get("name") == "default"), ""
        )
    return str(text or processor_template(folder) or "").replace("\r\n", "\n").removesuffix("\n")
