"""Hooks for schemathesis, which would seldom reach a model: a description cannot say which fields go together."""

from pathlib import Path

import schemathesis

# Or most of the time would go to filling the context.
_LIMITS = {"/v1/chat/completions": "max_tokens", "/v1/responses": "max_output_tokens"}


@schemathesis.hook
def before_call(context, case, kwargs):
    if not isinstance(body := case.body, dict):
        return
    if isinstance(body.get("model"), str):
        body["model"] = "tiny"
    if (limit := _LIMITS.get(case.operation.path)) and not body.keys() & _LIMITS.values():
        body[limit] = 4
    if isinstance(body.get("messages"), list):
        body["messages"] = [_fitted(each) if isinstance(each, dict) else each for each in body["messages"]]
        if case.operation.path == "/tokenize":
            case.body = {name: value for name, value in body.items() if name not in ("prompt", "add_special_tokens")}


def _fitted(message):
    strays = {"tool_call_id"} | (set() if message.get("role") == "assistant" else {"tool_calls", "reasoning_content"})
    needed = {"content": ""} | ({"tool_call_id": "call"} if message.get("role") == "tool" else {})
    return needed | {name: value for name, value in message.items() if name not in strays}


@schemathesis.hook
def after_call(context, case, response):
    with Path("answers").open("a") as answers:
        print(case.operation.path, response.status_code, file=answers)
