"""Reads JSON files, and parses dictionaries into dataclasses. An unknown key is an error."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import dacite

from cavia_jax.errors import CaviaError

Dataclass = TypeVar("Dataclass")

_STRICT_CONFIG = dacite.Config(strict=True, cast=[tuple])
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def parse_dataclass(cls: type[Dataclass], values: Mapping[str, Any], origin: object) -> Dataclass:
    """Builds the nested dataclass `cls` from `values`. Errors name `origin` as their source."""
    try:
        return dacite.from_dict(cls, values, _STRICT_CONFIG)
    except dacite.WrongTypeError as error:
        requirement = f"{error.field_path} must be {_describe_type(error.field_type)}"
        raise CaviaError(f"{origin}: {requirement}, not {error.value!r}.") from error
    except (dacite.DaciteError, TypeError) as error:
        raise CaviaError(f"{origin}: {error}") from error


def _describe_type(annotation: Any) -> str:
    """Returns a description of a type annotation for error messages, such as "an integer"."""
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(dict.fromkeys(_describe_type(x) for x in arguments if x is not NoneType))
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin in (tuple, list) and arguments:
        count = f"{len(arguments)} " if origin is tuple and ... not in arguments else ""
        return f"a list of {count}{_TYPE_NAMES.get(arguments[0], 'value')}s"
    if origin is dict and arguments:
        return f"names, each with {_describe_type(arguments[1])}"
    article = "an" if origin is int else "a"
    return f"{article} {_TYPE_NAMES.get(origin, 'group of keys')}"


def read_json(file: Path) -> dict[str, Any]:
    """Returns the JSON object in `file`. Raises CaviaError if it is unreadable or no object."""
    try:
        values = json.loads(file.read_bytes())
    except OSError as error:
        raise CaviaError(
            f"Cannot read {file}: {error.strerror or type(error).__name__}."
        ) from error
    except ValueError as error:
        raise CaviaError(f"{file} is not valid JSON: {error}.") from error
    if not isinstance(values, dict):
        raise CaviaError(f"{file} should hold a JSON object.")
    return values


def read_versioned_json(file: Path, max_version: int, keys: Iterable[str] = ()) -> dict[str, Any]:
    """Reads a JSON file that this package wrote.

    Raises CaviaError if its `format_version` exceeds `max_version`, or it lacks one of `keys`.
    """
    values = read_json(file)
    version = values.get("format_version")
    if isinstance(version, int) and version > max_version:
        raise CaviaError(
            f"{file} has format {version}, and this release reads up to {max_version}: "
            "upgrade cavia_jax."
        )
    if missing_keys := [key for key in ("format_version", *keys) if key not in values]:
        raise CaviaError(
            f"{file} is corrupt, or was not written by cavia_jax: it lacks {missing_keys[0]!r}."
        )
    return values
