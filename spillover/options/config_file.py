"""Reads settings written in YAML or JSON, however an editor saved them.

YAML's own typing misreads what people write (`0123456` is octal, `no` is false, `1.10` is 1.1), so it is not used. A
top-level value stays text, and means what it would as a flag. Further in, only JSON's literals have a type.
Messages give a line and never quote it, since it may hold a secret.
"""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from spillover.errors import ConfigError

_MAX_FILE_BYTES = 1 << 20
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_NULLS = ("", "~", "null")
_BOOLEANS = {"true": True, "false": False}
_KEY_SECTIONS = ("api_key", "api_keys")
# Dropped for lack of a value, as other keys are, one of these would leave the server or its store open.
_GUARDS = (*_KEY_SECTIONS, "admin_api_key", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "store_secret")
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")


def read_file(path: str, *, typed: bool = False) -> dict[str, Any]:
    """The mapping in a file. See `parse`."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large to be a config file")
    # Bytes in a legacy encoding do no harm in a comment; a value that has them is refused later.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return _parse_toml(text, path) if typed and path.lower().endswith(".toml") else parse(text, path, typed=typed)


def parse(text: str, source: str, *, typed: bool = False) -> dict[str, Any]:
    """The mapping in `text`, with underscores for the dashes in its own keys, and without keys that have no value.

    `source` names the text in messages. With `typed`, the top level is read like the levels further in.
    """
    mixed_indents = re.search(r"^\t", text, re.MULTILINE) and re.search(r"^ ", text, re.MULTILINE)
    # YAML indents with plain spaces only, and does not know the comments that editors allow in JSON.
    text = re.sub(r"^ *//", "#", text.replace("\xa0", " ").expandtabs(), flags=re.MULTILINE)
    try:
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if not _is_null(node)]
        if not documents:
            return {}
        if len(documents) > 1:
            raise _refusal(documents[1], "a second document starts here; keep one")
        if not isinstance(documents[0], yaml.MappingNode):
            raise _refusal(documents[0], 'expected settings, like `name: value` or {"name": "value"}')
        return _mapping(documents[0], typed, outermost=True)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " (some lines are indented with tabs and some with spaces)" if mixed_indents else ""
        problem = re.sub(r"^(found undefined \w+).*", r"\1; put the value in quotes", error.problem or "")
        raise ConfigError(f"{source}{line}: {problem}{hint}") from None
    except (yaml.YAMLError, UnicodeError):
        raise ConfigError(f"{source} is not YAML or JSON text") from None
    except RecursionError:
        raise ConfigError(f"{source} is nested too deeply") from None


def _parse_toml(text: str, source: str) -> dict[str, Any]:
    """SGLang also reads a store's settings from TOML."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{source}: {error}") from None


def _mapping(node: yaml.MappingNode, typed: bool, outermost: bool = False) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key_node, value_node in node.value:
        if not isinstance(key_node, yaml.ScalarNode):
            raise _refusal(key_node, "a key must be a name")
        key = _text(key_node).strip()
        if outermost:  # Further in, a key may be a plug-in's data, such as an HTTP header.
            key = key.removeprefix("--").replace("-", "_")
        if key in values:
            raise _refusal(key_node, f"{key_node.value} is given twice")
        is_keys = outermost and key in _KEY_SECTIONS and isinstance(value_node, yaml.MappingNode)
        values[key] = _tenants(value_node) if is_keys else _value(value_node, typed)
        if outermost and key in _GUARDS and values[key] is None:
            remedy = f"indent keys under {key_node.value}" if key in _KEY_SECTIONS else "give it one"
            raise _refusal(key_node, f"{key_node.value} has no value; {remedy}, or remove the line to go without")
    return {key: value for key, value in values.items() if value is not None}


def _tenants(node: yaml.MappingNode) -> dict[str, Any]:
    """Here the keys are secrets, and one with no value is still a key."""
    tenants: dict[str, Any] = {}
    for key_node, value_node in node.value:
        if not isinstance(key := _value(key_node, typed=False), str):
            raise _refusal(key_node, "expected `KEY: TENANT`")
        if key in tenants:
            raise _refusal(key_node, "this API key is given twice")
        tenants[key] = _value(value_node, typed=False)
    return tenants


def _value(node: yaml.Node, typed: bool) -> Any:
    # `key: !abc` and `key: &abc` would read as no value at all.
    if node.tag.startswith("!") or (
        _is_unquoted(node) and not node.value and node.end_mark.index > node.start_mark.index
    ):
        raise _refusal(node, "a value that starts with ! or & must be in quotes")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, typed=True)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, typed) for item in node.value]
    if _is_null(node):
        return None
    text = _text(node)
    if typed and _is_unquoted(node):
        return json.loads(text) if _NUMBER.fullmatch(text) else _BOOLEANS.get(text.lower(), text)
    return text


def _text(node: yaml.Node) -> str:
    if "\ufffd" in node.value:
        raise _refusal(node, "this is not UTF-8; save the file as UTF-8")
    if _is_unquoted(node) and node.value.startswith(_CURLY_QUOTES):
        raise _refusal(node, 'curly quotes are not quotes here; use "')
    # JSON escapes a character past U+FFFF as two surrogates, which YAML leaves apart.
    return str(node.value.encode("utf-16", "surrogatepass").decode("utf-16"))


def _is_unquoted(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None


def _is_null(node: yaml.Node) -> bool:
    return _is_unquoted(node) and node.value.lower() in _NULLS


def _refusal(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
