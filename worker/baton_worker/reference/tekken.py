"""What Mistral's own library takes for granted of a tekken.json, the only tokenizer that some models come with."""

from pathlib import Path

from baton_worker.reference.files import read_json

FILE = "tekken.json"
# transformers would begin a text with no token, and know no end.
OPTIONS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}

# These versions lay out messages alike. They differ over tools, for which the template has no place.
_VERSIONS = ("v7", "v11", "v13")
_TEMPLATE = r"""{{- bos_token -}}
{%- for message in messages -%}
  {%- set opens = loop.first or loop.previtem.role != message.role -%}
  {%- set closes = loop.last or loop.nextitem.role != message.role -%}
  {%- if message.role == 'system' -%}
    {{- '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' -}}
  {%- elif message.role == 'user' -%}
    {{- ('[INST]' if opens else '\n\n') + message.content + ('[/INST]' if closes else '') -}}
  {%- elif message.role == 'assistant' -%}
    {{- ('' if opens else '\n\n') + (message.content.rstrip(' ') + eos_token if closes else message.content) -}}
  {%- else -%}
    {{- raise_exception('This model takes only system, user and assistant messages.') -}}
  {%- endif -%}
{%- endfor -%}"""


def implied_template(folder: Path) -> str | None:
    return _TEMPLATE if read_json(folder / FILE)["config"].get("version") in _VERSIONS else None
