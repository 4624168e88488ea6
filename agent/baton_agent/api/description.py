"""Our OpenAPI description. Routes read their own bodies, so FastAPI has to be told what they take."""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from baton_agent.api.bodies import Json, Object
from baton_contract import RELEASE

_WORDS = {"type": ["string", "null"]}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {
        "error": {
            "type": "object",
            "required": ["message", "type", "param", "code"],
            "properties": {"message": {"type": "string"}, "type": {"type": "string"}, "param": _WORDS, "code": _WORDS},
        }
    },
}


def takes(kind: type[Object], *, may_stream: bool = False) -> Json:
    """The `openapi_extra` of a route that reads such a body."""
    schema = kind.model_json_schema(ref_template=f"#/components/schemas/{kind.__name__}.{{model}}")
    schema["$defs"] = {f"{kind.__name__}.{name}": part for name, part in schema.get("$defs", {}).items()}
    body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    return body | ({"responses": {"200": {"content": {"text/event-stream": {}}}}} if may_stream else {})


def describe(app: FastAPI) -> Json:
    description = get_openapi(title="Baton", version=RELEASE, routes=app.routes)
    schemas = description.setdefault("components", {}).setdefault("schemas", {})
    refusal = {"description": "An error", "content": {"application/json": {"schema": _ERROR}}}
    for operation in (operation for path in description["paths"].values() for operation in path.values()):
        operation["responses"].pop("422", None)  # FastAPI's, which we send as 400
        operation["responses"] |= {"4XX": refusal, "5XX": refusal}
        for content in operation.get("requestBody", {}).get("content", {}).values():
            schemas |= content["schema"].pop("$defs", {})
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return description | {"security": [{"key": []}]}
