"""Makes a JSON schema say to llguidance what it says to everyone else. Pure.

llguidance itself objects to the keywords that it lacks. These are the cases in which it would not, and would let an
invalid answer through.
"""

import json
from typing import Any

# It reads numbers as doubles.
_LARGEST_EXACT = 2**53 - 1
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_MAPS_OF_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
# Under an older $schema it skips the keywords that came later. The others say nothing of which answers are valid.
_DROPPED = {"$schema", "default", "examples"}
# Its dates have a 29th of February in every year.
_REAL_DAY = r"^(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00|\d{4}-(0[13-9]|1|02-([01]|2[0-8])))"
# Its own white space is endless, even with a bounded pattern, and a model that is at a loss fills its answer with it.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Unenforceable(Exception):
    """The message names the keyword."""


def for_llguidance(schema: dict[str, Any]) -> str:
    """On one line."""
    try:
        return json.dumps(_exact(schema) | {"x-guidance": _OPTIONS}, allow_nan=False)
    except ValueError:
        raise Unenforceable("it has a number that is not finite") from None
    except RecursionError:
        raise Unenforceable("it is nested too deeply") from None


def _exact(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_exact(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        if keyword not in _DROPPED and not (keyword == "uniqueItems" and value is False):
            result[keyword] = _exact_value(keyword, value)
    least, required = schema.get("minProperties"), schema.get("required")
    if isinstance(least, int) and least > max(1, len(required) if isinstance(required, list) else 0):
        raise Unenforceable('"minProperties" could be met by repeating a key. List the keys under "required"')
    if schema.get("format") in ("date", "date-time"):
        result.setdefault("pattern", _REAL_DAY)
    return result


def _exact_value(keyword: str, value: Any) -> Any:
    if keyword == "x-guidance":
        raise Unenforceable('"x-guidance" is not supported')
    if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
        return {name: _exact(each) for name, each in value.items()}
    if keyword in _BOUNDS and isinstance(value, int | float) and value * _BOUNDS[keyword] > _LARGEST_EXACT:
        return _BOUNDS[keyword] * _LARGEST_EXACT  # tighter, so every answer is still valid
    if keyword in ("const", "enum", "multipleOf", *_BOUNDS):
        if _has_inexact_number(value):
            raise Unenforceable(f'"{keyword}" has a number beyond {_LARGEST_EXACT}, which cannot be held exactly')
        return value
    return _exact(value)  # under an unknown keyword too, where a $ref may point


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > _LARGEST_EXACT
