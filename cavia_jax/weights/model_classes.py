"""Records a custom model class by its name, and finds that name in code that the user supplies.

A record holds no path or module, so opening a model can never choose what is imported.
"""

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cavia_jax.errors import CaviaError
from cavia_jax.io.python_files import import_file

CLASS_KEY = "model_class"  # in model.json and config.json; absent for the stock class
# Releases that read only version 1 would ignore CLASS_KEY, and run the stock network.
CUSTOM_CLASS_FORMAT_VERSION = 2

CodeSource = str | os.PathLike[str] | type  # a Python file, or the class itself
Code = CodeSource | Sequence[CodeSource] | None


def make_missing_code_error(path: Path, class_name: str) -> CaviaError:
    """Returns the error for the model at `path`, whose `class_name` no supplied code defines."""
    return CaviaError(
        f"{path} holds a model of the class {class_name}, and loads only with code that defines "
        "that class.",
        hint="Name its Python file: --code FILE, or code=FILE in Python.",
    )


def describe_class(model_class: type, stock_class: type) -> dict[str, Any]:
    """Returns the keys that `model_class` sets in a record: none if it is `stock_class`."""
    if model_class is stock_class:
        return {}
    return {"format_version": CUSTOM_CLASS_FORMAT_VERSION, CLASS_KEY: model_class.__name__}


def find_class(class_name: str | None, stock_class: type, code: Code) -> Any:
    """Returns the subclass of `stock_class` named `class_name` in `code`, or None.

    Without a `class_name`, it imports nothing.

    Raises:
        CaviaError: if a file cannot be imported, or several files define such a class.
    """
    if not class_name:
        return None
    # Keyed by file, since one that is also imported by its sibling defines its classes twice.
    classes_by_file = {
        file: candidate
        for file, candidate in _iterate_classes(code)
        if candidate.__name__ == class_name and stock_class in candidate.__mro__[1:]
    }
    if len(classes_by_file) > 1:
        raise CaviaError(
            f"The class {class_name} is ambiguous: {' and '.join(classes_by_file)} define it."
        )
    return next(iter(classes_by_file.values()), None)


def _iterate_classes(code: Code) -> Iterator[tuple[str, type]]:
    """Yields each class that `code` is, inherits from, defines or imports, with its own file."""
    for source in [code] if isinstance(code, str | os.PathLike | type) else code or ():
        if isinstance(source, type):
            yield from ((_get_defining_file(cls), cls) for cls in source.__mro__)
            continue
        file = Path(source).expanduser().resolve()
        try:
            yield from _import_classes(file, file.read_bytes())
        except Exception as error:  # the file is the user's own code
            raise CaviaError(f"Cannot import the code in {source}: {error!r}") from error


@functools.cache
def _import_classes(file: Path, content: bytes) -> list[tuple[str, type]]:
    """Imports `file` once for each `content`, so that its models share their compiled programs."""
    values = vars(import_file(file)).values()
    return [(_get_defining_file(value), value) for value in values if isinstance(value, type)]


def _get_defining_file(cls: type) -> str:
    """Returns the real path of the module of `cls`, or the module's name if it has no file."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return os.path.realpath(file) if file else cls.__module__
