"""Hooks for schemathesis, which would otherwise seldom get past the model's name, or past /tokenize's choice."""

from pathlib import Path

import schemathesis

# Or most of the time would go to filling the context.
_LIMITS = {"/v1/chat/completions": "max_tokens", "/v1/responses": "max_output_tokens"}


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"
        if (limit := _LIMITS.get(case.operation.path)) and not case.body.keys() & _LIMITS.values():
            case.body[limit] = 4
    if case.operation.path == "/tokenize" and isinstance(case.body, dict) and case.body.get("messages"):
        case.body = {name: value for name, value in case.body.items() if name not in ("prompt", "add_special_tokens")}


@schemathesis.hook
def after_call(context, case, response):
    with Path("answers").open("a") as answers:
        print(case.operation.path, response.status_code, file=answers)
