"""Arguments that several commands take."""

import argparse
import os
import re
from pathlib import Path

from cavia_jax import DEFAULT_MODEL
from cavia_jax.errors import CaviaError

MODEL_HELP = "photo, demo, a model directory, a workdir, one of its checkpoints or hf://OWNER/NAME"


def get_core_count() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def parse_size(text: str) -> tuple[int, int]:
    """Parses `text` such as 256 or 320x576 into (height, width)."""
    if not (match := re.fullmatch(r"([1-9]\d*)(?:\s*[x×,]\s*([1-9]\d*))?", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 256 or 320x576")
    return int(match[1]), int(match[2] or match[1])


def parse_path(text: str) -> Path:
    """Parses `text` as a local path, which may start with ~, or as a gs:// path."""
    from cavia_jax.io.outputs import resolve_path

    try:
        return resolve_path(text)
    except CaviaError as error:  # argparse would hide the message of a ValueError
        raise argparse.ArgumentTypeError(error.format_with_hint()) from error


def parse_local_path(text: str) -> Path:
    """Parses `text` as a local path, which may start with ~. It refuses a URL."""
    if re.match(r"\w{2,}://", text):
        raise argparse.ArgumentTypeError(f"{text} is not a local path: copy it, or mount it")
    return Path(os.path.expanduser(text))


def _parse_override(text: str) -> tuple[str, str]:
    """Splits `text` of the form KEY=VALUE."""
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"write it as --config.{key}=VALUE")
    return key, value


def add_config_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """Adds --config, which is required unless it has a `default`, --set and --code."""
    help_text = "a config file, or a config's name" + (f"; default: {default}" if default else "")
    parser.add_argument("--config", required=not default, default=default, help=help_text)
    parser.add_argument(
        "--set",
        dest="overrides",
        action="append",
        default=[],
        type=_parse_override,
        metavar="KEY=VALUE",
        help="change one key of the config; the same as --config.KEY=VALUE",
    )
    parser.add_argument(
        "--code",
        dest="overrides",
        action="append",
        type=lambda file: ("code", file),
        metavar="FILE",
        help="the Python file that defines the class of config.init_from, if that is custom",
    )


def add_model_argument(parser: argparse.ArgumentParser, default: str = DEFAULT_MODEL) -> None:
    help_text = f"{MODEL_HELP}; default: %(default)s"
    parser.add_argument("--model", default=default, help=help_text)
    add_code_argument(parser)


def add_code_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --code, which a model of a custom class needs."""
    help_text = "a Python file that defines the model's class, if that is custom; repeatable"
    parser.add_argument("--code", action="append", metavar="FILE", help=help_text)


def add_scale_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds --scale and --no-normalize, which set how far the cameras travel."""
    add = parser.add_argument
    add("--scale", type=float, default=1.0, help="multiplies how far the cameras travel")
    add(
        "--no-normalize",
        dest="normalize",
        action="store_false",
        help="camera files and depth are in the model's units already",
    )
