"""Errors keep command-line advice in their hint."""

import ast
import pickle
import re
import traceback

import pytest

from cavia_jax.errors import CaviaError, MissingInputsError
from tests.conftest import ROOT


def test_hint_is_in_traceback_and_not_in_message():
    error = CaviaError("The seed is negative.", hint="Set --seed.")
    assert str(error) == "The seed is negative."
    assert error.format_with_hint() == "The seed is negative. Set --seed."
    assert "Set --seed." in "".join(traceback.format_exception(error))


def test_missing_inputs_keep_their_hints_through_pickling():
    error = MissingInputsError([CaviaError("No model.", "Train it."), CaviaError("No data.")])
    assert pickle.loads(pickle.dumps(error)).format_with_hint() == "No model. Train it.\nNo data."


def find_flags_in_messages(source):
    """Returns the flags that `source` names in the first argument of any error."""
    flags = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("Error") and node.args:
            flags += re.findall(r"(?<!-)--[a-z][\w-]*", ast.unparse(node.args[0]))
    return flags


def test_flag_search_reads_only_messages():
    source = 'raise CaviaError(f"{x}: use --out", hint="or --model")'
    assert find_flags_in_messages(source) == ["--out"]


@pytest.mark.parametrize(
    "package",
    sorted(
        p.parent.name for p in ROOT.glob("cavia_jax/*/__init__.py") if "cli" not in p.parts[-2:]
    ),
)
def test_library_error_messages_name_no_flags(package):
    for file in (ROOT / "cavia_jax" / package).rglob("*.py"):
        assert not find_flags_in_messages(file.read_text()), file
