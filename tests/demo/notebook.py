"""The notebook, with its form fields filled in as a user would."""

import re

import nbformat

from tests.conftest import ROOT


def read_notebook(**fields):
    notebook = nbformat.read(ROOT / "notebooks" / "demo.ipynb", as_version=4)
    for name, value in fields.items():
        field = re.compile(f"^{name} = .*# @param.*", re.MULTILINE)
        (cell,) = [cell for cell in notebook.cells if field.search(cell.source)]
        cell.source = cell.source.replace(field.search(cell.source)[0], f"{name} = {value!r}")
    return notebook


def read_code_cells(**fields):
    return [cell.source for cell in read_notebook(**fields).cells if cell.cell_type == "code"]


def read_install_cell(**fields):
    return read_code_cells(**fields)[0]
