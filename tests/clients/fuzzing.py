"""Hooks for schemathesis, which would otherwise seldom get past the model's name, or past /tokenize's choice."""

from pathlib import Path

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"
    if case.operation.path == "/tokenize" and isinstance(case.body, dict) and case.body.get("messages"):
        case.body = {name: value for name, value in case.body.items() if name not in ("prompt", "add_special_tokens")}


@schemathesis.hook
def after_call(context, case, response):
    with Path("answers").open("a") as answers:
        print(case.operation.path, response.status_code, file=answers)
