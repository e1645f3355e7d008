"""Holding calls against Google's discovery document for the TPU API."""

import functools
import json
import re
from pathlib import Path

DOCUMENT = Path(__file__).parents[3] / "shared/data/tpu/tpu.v2.json"
_TYPES = {"string": str, "boolean": bool, "integer": int, "array": list, "object": dict}


@functools.cache
def _document():
    return json.loads(DOCUMENT.read_text())


def check(verb, path, query, body, reply):
    """`reply` is None where it was an error."""
    resources = _document()["resources"]["projects"]["resources"]["locations"]["resources"]
    (method,) = [
        method
        for resource in resources.values()
        for method in resource["methods"].values()
        if method["httpMethod"] == verb
        and re.fullmatch(re.sub(r"{\w+}", "[^/:]+", "/" + method["flatPath"]), path)
    ]
    assert all(method["parameters"][name]["location"] == "query" for name in query)
    assert (body is None) == ("request" not in method), path
    if body is not None:
        _fits(method["request"], body, sent=True)
    if reply is not None:
        _fits(method["response"], reply, sent=False)


def _fits(schema, value, sent):
    assert not (sent and schema.get("readOnly")), value
    schema = _document()["schemas"][schema["$ref"]] if "$ref" in schema else schema
    assert isinstance(value, _TYPES.get(schema["type"], object)), value
    assert value in schema.get("enum", [value])
    if schema["type"] == "array":
        for item in value:
            _fits(schema["items"], item, sent)
    elif schema["type"] == "object":
        for name, item in value.items():
            _fits(schema.get("additionalProperties") or schema["properties"][name], item, sent)
