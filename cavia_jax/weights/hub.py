"""Downloads files of Hugging Face hub models, which are named hf://OWNER/NAME[@REVISION]."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from cavia_jax.errors import CaviaError

SCHEME = "hf://"


def is_hub_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith(SCHEME)


def download_files(name: str, files: list[str]) -> tuple[Path, str]:
    """Downloads `files` from the hub model `name`, unless they are cached.

    Returns:
        The cache directory that holds them, and `name` pinned to the commit that they came from.
    """
    import huggingface_hub

    if not (match := re.fullmatch(rf"{SCHEME}(\w[\w.-]*/[\w.-]+)(?:@([\w./-]+))?/?", name)):
        raise CaviaError(f"{name} is not of the form hf://OWNER/NAME or hf://OWNER/NAME@REVISION.")
    with translate_hub_errors(f"Cannot download {name} from the hub"):
        directory = Path(
            huggingface_hub.snapshot_download(match[1], revision=match[2], allow_patterns=files)
        )
    if missing := [file for file in files if not (directory / file).is_file()]:
        raise CaviaError(f"{name} is not a model folder: it lacks {missing[0]}.")
    return directory, f"{SCHEME}{match[1]}@{directory.name}"  # a snapshot is named after its commit


@contextlib.contextmanager
def translate_hub_errors(context: str) -> Iterator[None]:
    """Re-raises any error of the hub client as a CaviaError that begins with `context`."""
    try:
        yield
    except CaviaError:
        raise
    except Exception as error:  # the hub's HTTP client has its own exception types
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        raise CaviaError(
            f"{context} ({reason}). "
            "If it is gated or private, get access there and run `hf auth login`."
        ) from error
