"""The examples in README.md and docs/, and the generated reference.

A fenced block after `<!--test-->` runs under `make test-slow`. One after `<!--file:NAME-->` is
written to NAME for later blocks. A page's blocks run in order, in one temporary directory.
"""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from cavia_jax.cli import build_parser
from cavia_jax.io.python_files import import_file

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]
TIMEOUT_SECONDS = 1800
BLOCK_PATTERN = re.compile(r"^(?:<!--(test|file:\S+)-->\n)?```(\w*)\n(.*?)^```$", re.M | re.S)


class Block(NamedTuple):
    marker: str
    language: str
    text: str


def read_blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    blocks = [Block(*groups) for groups in BLOCK_PATTERN.findall(text)]
    marker_count = len(re.findall(r"<!--\s*(?:test|file)", text))
    assert marker_count == sum(bool(block.marker) for block in blocks), f"stray marker in {page}"
    return blocks


def list_commands():
    for page in PAGES:
        for block in read_blocks(page):
            for command in re.findall(r"^cavia (.*)", block.text.replace("\\\n", " "), re.M):
                yield page, shlex.split(command, comments=True)


@pytest.fixture(scope="module")
def reference():
    return import_file(ROOT / "docs/_site/generated_reference.py")


def test_documented_commands_parse():
    parser, commands, rejected = build_parser(), list(list_commands()), []
    for page, arguments in commands:
        try:  # `cli.main` makes the same substitution
            parser.parse_args([re.sub(r"^--config\.", "--set=", word) for word in arguments])
        except SystemExit as error:
            if error.code:
                rejected.append((page, arguments))
    assert len(commands) > 50
    assert rejected == []


def test_python_blocks_compile():
    modules = [
        compile(block.text, page, "exec")
        for page in PAGES
        for block in read_blocks(page)
        if block.language == "python"
    ]
    assert len(modules) > 10


def test_troubleshooting_quotes_messages_from_source():
    strings = "\n".join(
        node.value
        for file in ROOT.glob("cavia_jax/**/*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    messages = re.findall(r"^\| `([^`]+)`", page, re.M)
    fragments = [fragment.strip() for message in messages for fragment in message.split("…")]
    assert len(messages) > 10
    assert [fragment for fragment in fragments if fragment not in strings] == []


@pytest.mark.parametrize("section", ["commands", "config"])
def test_every_option_and_key_has_description(reference, section):
    lines = "\n".join(reference.GENERATORS[section]()).splitlines()
    assert len(lines) > 100
    assert [line for line in lines if line.endswith("|  |")] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(block.marker for block in read_blocks(page))]
)
def test_marked_examples_run(page, tmp_path):
    (tmp_path / "docs").mkdir()
    for name in ("photo.jpg", "docs/coffee.jpg"):
        shutil.copy(ROOT / "docs/coffee.jpg", tmp_path / name)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = {key: value for key, value in os.environ.items() if key != "CAVIA_ROOT"}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    interpreters = {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}
    for block in read_blocks(page):
        if block.marker.startswith("file:"):
            (tmp_path / block.marker.removeprefix("file:")).write_text(block.text, encoding="utf-8")
        elif block.marker:
            process = subprocess.run(
                [*interpreters[block.language], block.text],
                cwd=tmp_path,
                env=environment,
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
            )
            assert process.returncode == 0, f"{block.text}\n{process.stderr}"
