"""Imports the Python files that a user names: a config, or the code of a model's class."""

import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any


def import_file(file: Path) -> ModuleType:
    """Imports `file` as a module, so that its classes persist and it can import its siblings."""
    module_name = f"cavia_config_{file.stem}"
    loader = SourceFileLoader(module_name, str(file))  # whatever its suffix is
    spec: Any = importlib.util.spec_from_file_location(module_name, file, loader=loader)
    directory = str(file.resolve().parent)
    if directory not in sys.path:
        # An editable install puts the checkout last, where its configs/ would hide a sibling.
        ends_with_checkout = (Path(sys.path[-1]) / "pyproject.toml").is_file()
        sys.path.insert(-1 if ends_with_checkout else len(sys.path), directory)
    sys.modules[module_name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
