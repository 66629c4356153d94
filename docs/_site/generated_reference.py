"""A Sphinx extension that replaces `<!-- generated: NAME -->` with Markdown made from the source.

A repository host hides the comment, so the page around it still reads well there.
"""

import argparse
import dataclasses
import inspect
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cavia_jax import configs
from cavia_jax.cli import build_parser
from cavia_jax.data.shapes import SampleShape
from cavia_jax.keyframes.config import KeyframeRunConfig
from cavia_jax.multiview.config import MultiViewRunConfig
from cavia_jax.multiview.distill import DistillConfig
from cavia_jax.training.config import RunConfig, read_config

PUBLIC_NAMES_PAGE = Path(__file__).parents[1] / "python.md"


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Returns a Markdown table of `rows` under `header`."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def format_command(parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yields the usage and the arguments of each command under `parser`."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from format_command(subparser)
            return
    yield f"## {parser.prog}\n\n{parser.description}\n\n```text\n{parser.format_usage()}```"
    formatter = parser._get_formatter()
    for group in parser._action_groups:
        rows = [
            [
                f"`{formatter._format_action_invocation(action)}`",
                formatter._expand_help(action) if action.help else "",
            ]
            for action in group._group_actions
            if action.dest != "help"
        ]
        if rows:
            title = str(group.title)
            yield format_table([title[0].upper() + title[1:], "Meaning"], rows)


def get_field_descriptions(cls: type) -> dict[str, str]:
    """Returns each field's description: its entry under Args, or else its trailing comment."""
    descriptions: dict[str, str] = {}
    for base in reversed(cls.__mro__[:-1]):
        descriptions |= re.findall(r"^    (\w+): .*?  # (.*)", inspect.getsource(base), re.M)
        arguments = inspect.cleandoc(base.__doc__ or "").partition("Args:\n")[2].split("\n\n")[0]
        for names, text in re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", arguments, re.M):
            descriptions |= dict.fromkeys(names.split(", "), " ".join(text.split()))
    return descriptions


def list_keys(config: Any, prefix: str = "") -> Iterator[list[str]]:
    """Yields the dotted name, default and description of each key in the dataclass `config`."""
    descriptions = get_field_descriptions(type(config))
    for field in dataclasses.fields(config):
        value, key = getattr(config, field.name), prefix + field.name
        if dataclasses.is_dataclass(value):
            summary = inspect.cleandoc(value.__doc__ or "").split("\n")[0]
            yield [f"**`{key}`**", "", descriptions.get(field.name, summary)]
            yield from list_keys(value, f"{key}.")
        else:
            yield [f"`{key}`", f"`{value!r}`", descriptions.get(field.name, "")]


def format_config_keys() -> Iterator[str]:
    """Yields a table for each run config, without the rows that it inherits unchanged."""
    common_rows = list(list_keys(RunConfig()))
    multiview_rows = list(list_keys(MultiViewRunConfig()))
    shape_rows = list(list_keys(SampleShape(), "shapes.NAME."))
    for title, rows, inherited_rows in [
        ("Every run", common_rows, []),
        ("Cavia", multiview_rows + shape_rows, common_rows),
        ("Distillation", list(list_keys(DistillConfig())), multiview_rows),
        ("The keyframe model", list(list_keys(KeyframeRunConfig())), common_rows),
    ]:
        new_rows = [row for row in rows if row not in inherited_rows]
        yield f"## {title}\n\n{format_table(['Key', 'Default', 'Meaning'], new_rows)}"


def format_recipes() -> Iterator[str]:
    """Yields the docstring and the main values of each installed config."""
    for name in sorted(module.name for module in pkgutil.iter_modules(configs.__path__)):
        docstring = pkgutil.resolve_name(f"{configs.__name__}.{name}").__doc__.strip()
        config = read_config(name)
        values = {
            "Starts from": f"`{config.init_from}`" if config.init_from else "scratch",
            "Steps": f"{config.steps:,}",
            "Batch": str(config.batch_size),
            "Learning rate": f"{config.optimizer.learning_rate:g}",
            "Size": "×".join(map(str, config.size)),
            "Source weights": ", ".join(
                f"`{source}` {weight:.3g}" for source, weight in config.sources.items()
            ),
        }
        summary, _, details = docstring.partition("\n\n")
        yield f"## {name}\n\n{summary}\n\n{format_table(list(values), [list(values.values())])}"
        if details:
            yield f"```text\n{details}\n```"


def list_public_names() -> Iterator[tuple[str, list[str]]]:
    """Yields each module in the list of docs/python.md, with its public names."""
    page = PUBLIC_NAMES_PAGE.read_text(encoding="utf-8")
    for module, names in re.findall(r"^- `(cavia_jax[\w.]*)`: (.*)", page, re.M):
        yield module, re.findall(r"`(\w+)`", names)


def format_public_names() -> Iterator[str]:
    """Yields an autodoc directive for each public name."""
    for module, names in list_public_names():
        yield f"## {module}"
        for name in names:
            if inspect.isclass(pkgutil.resolve_name(f"{module}:{name}")):
                directive = f"autoclass:: {module}.{name}\n"
                directive += "   :members:\n   :special-members: __call__"
            else:
                directive = f"autofunction:: {module}.{name}"
            yield f"```{{eval-rst}}\n.. {directive}\n```"


GENERATORS = {
    "commands": lambda: format_command(build_parser()),
    "config": format_config_keys,
    "recipes": format_recipes,
    "api": format_public_names,
}


def expand_markers(app: Any, docname: str, source: list[str]) -> None:
    """Replaces the markers in `source[0]`, which is the text of the page `docname`."""
    source[0] = re.sub(
        r"^<!-- generated: (\w+) -->$",
        lambda match: "\n\n".join(GENERATORS[match[1]]()),
        source[0],
        flags=re.M,
    )


def escape_shape_stars(
    app: Any, kind: str, name: str, target: Any, options: Any, lines: list[str]
) -> None:
    """Escapes the star of a shape such as [*rows, tokens] in `lines`, which would start italics."""
    lines[:] = [re.sub(r"(?<=[\[ ])\*(?=[a-z]+[,\]])", r"\\*", line) for line in lines]


def setup(app: Any) -> None:
    """Registers the extension with the Sphinx application `app`."""
    app.connect("source-read", expand_markers)
    app.connect("autodoc-process-docstring", escape_shape_stars)
