"""Reads a bounded JSON body into a pydantic object.

Nothing that could change an answer is ignored: a parameter is implemented, or known to be harmless, or refused by name.
"""

from collections.abc import Callable, Collection
from typing import Annotated, Any, ClassVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json
from starlette.requests import Request

from baton_agent.api.errors import ApiError
from baton_contract.worker_pb2 import TokenIds

MAX_BODY_BYTES = 16 * 2**20
# Parsing holds up the whole agent, and its time and memory follow the number of values, not of bytes. Numbers are
# cheap, and a prompt can be a million of them.
MAX_STRINGS_AND_CONTAINERS = 250_000
MAX_VALUES = 1_100_000
MAX_NESTING = 64

type Json = dict[str, Any]
type ModelName = Annotated[str, Field(max_length=256)]
type TokenId = Annotated[int, Field(ge=0, lt=2**32)]
type Tokens = Annotated[list[TokenId], Field(fail_fast=True)]


def invalid(param: str, problem: str) -> PydanticCustomError:
    """For a validator to raise. `param` is relative to what it validates, and may be empty."""
    return PydanticCustomError("invalid", "{problem}", {"problem": problem, "param": param})


def expecting(shape: str) -> WrapValidator:
    """Gives a union one complaint, in place of one for each of its members."""

    def validate(given: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(given)
        except ValidationError:
            raise invalid("", f"it must be {shape}") from None

    return WrapValidator(validate)


type Prompts = Annotated[
    str | Tokens | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)],
    Field(union_mode="left_to_right"),
    expecting("a string, a list of token ids from 0 up, or a list of either"),
]


def as_batch(prompts: Prompts) -> list[Any]:
    """An empty list is one prompt with no tokens."""
    return prompts if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int) else [prompts]


def each_prompt(prompts: Prompts) -> list[str | TokenIds]:
    return [prompt if isinstance(prompt, str) else TokenIds(ids=prompt) for prompt in as_batch(prompts)]


def or_string(kind: Any, expand: Callable[[str], object]) -> BeforeValidator:
    """Lets a string stand for a value of this kind."""
    return BeforeValidator(
        lambda given: expand(given) if isinstance(given, str) else given, json_schema_input_type=str | kind
    )


def by_type(*kinds: type["Object"], words: Collection[str] = (), refused: Json | None = None) -> BeforeValidator:
    """Reads an object as the kind that its `type` names, so that an error is that kind's and has a plain path.

    With no type it is of the first kind. One of `words` may stand in its place. `refused` has reasons, by type.
    """
    table = {name: kind for kind in kinds for name in get_args(kind.model_fields["type"].annotation)}

    def choose(given: object) -> object:
        if isinstance(given, str) and given in words:
            return given
        if not isinstance(given, dict):
            raise invalid("", f"it must be {' or '.join([*map(repr, words), 'an object'])}")
        if (name := given.get("type")) is None:
            return kinds[0].model_validate(given)
        if isinstance(name, str) and name in table:
            return table[name].model_validate(given)
        usual = f"Baton does not implement {name!r:.64}. It takes {', '.join(table)}"
        raise invalid("type", (refused or {}).get(str(name), usual))

    return BeforeValidator(choose)


def _describe_what_is_dropped(schema: Json, kind: type["Object"]) -> None:
    properties = schema.setdefault("properties", {})
    properties |= {name: {"description": "Ignored."} for name in sorted(kind.harmless)}
    properties |= {name: {"enum": [None, *neutral]} for name, neutral in kind.unimplemented.items()}


class Object(BaseModel):
    """A null is the same as no value."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, json_schema_extra=_describe_what_is_dropped)

    harmless: ClassVar[frozenset[str]] = frozenset()
    # Parameters that are not implemented, each with the values that ask for nothing.
    unimplemented: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Why, for those of them that have a better reason than the usual one.
    reasons: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, neutral in cls.unimplemented.items():
            if given.get(name) not in (None, *neutral):
                usual = "Baton does not implement this parameter, and ignoring it would change the answer"
                raise invalid(name, cls.reasons.get(name, usual))
        dropped = cls.harmless.union(cls.unimplemented)
        return {name: value for name, value in given.items() if value is not None and name not in dropped}


async def read[Body: Object](http: Request, kind: type[Body]) -> Body:
    body = bytearray()
    declared = int(http.headers.get("content-length", 0))
    async for piece in http.stream():
        body += piece
        if max(len(body), declared) > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.", code="body_too_large")
    return parse(kind, bytes(body))


def parse[Body: Object](kind: type[Body], body: bytes) -> Body:
    _refuse_if_intricate(body)
    try:
        given = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError(400, "The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as failure:
        first = failure.errors(include_input=False)[0]
        path = [*first["loc"], first.get("ctx", {}).get("param", "")]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).strip(".")[:200]
        problem = "Baton does not implement this parameter" if first["type"] == "extra_forbidden" else first["msg"]
        raise ApiError(400, f"{param}: {problem}.", param=param) from None


_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def _refuse_if_intricate(body: bytes) -> None:
    # With the escapes gone, every quotation mark opens or closes a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    strings = unescaped.count(b'"') // 2
    structure = b"".join(unescaped.split(b'"')[::2]) if strings <= MAX_STRINGS_AND_CONTAINERS else b""
    brackets = structure.translate(_BRACKETS, _NOT_BRACKETS)
    if strings + brackets.count(b"[") > MAX_STRINGS_AND_CONTAINERS or structure.count(b",") >= MAX_VALUES:
        raise ApiError(
            413,
            f"The body is over the limit of {MAX_VALUES:,} JSON values, or of {MAX_STRINGS_AND_CONTAINERS:,} strings, "
            "lists and objects. Send fewer messages, parts or tokens.",
            code="body_too_large",
        )
    depth = 0
    # Any more than this would close what was never opened.
    for bracket in brackets[: 2 * MAX_STRINGS_AND_CONTAINERS]:
        depth += 1 if bracket == ord("[") else -1
        if depth > MAX_NESTING:
            raise ApiError(400, f"The body's JSON nests deeper than the limit of {MAX_NESTING}.", code="body_too_deep")
