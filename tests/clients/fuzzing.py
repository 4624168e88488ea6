"""Hooks for schemathesis, which would otherwise seldom get past the model's name."""

from pathlib import Path

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body["model"] = "tiny"


@schemathesis.hook
def after_call(context, case, response):
    with Path("answers").open("a") as answers:
        print(case.operation.path, response.status_code, file=answers)
