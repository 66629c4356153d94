"""Reads Cap3D's captions and Objaverse's tags, which identify an asset by its file's stem."""

import functools
import gzip
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cavia_jax.curation.tables import read_rows
from cavia_jax.errors import CaviaError


def find_captioned_uids(file: Path, uids: Collection[str]) -> set[str]:
    """Returns the `uids` that have a non-empty caption in `file`, a table of uid and caption."""
    lowercase_uids = {uid.lower() for uid in uids}
    rows = (list(row.values()) if isinstance(row, dict) else row for _, row in read_rows(file))
    has_caption: dict[str, bool] = {}
    for name, *caption_cells in filter(None, rows):
        if (uid := re.sub(r".*[/\\]|\.gl(b|tf)$", "", str(name).lower())) in lowercase_uids:
            has_caption[uid] = has_caption.get(uid, False) or any(caption_cells)
    if not has_caption:
        raise CaviaError(
            f"{file} names none of the assets, such as {next(iter(uids))}. "
            "Its rows should be a file's name, and a caption."
        )
    return {uid for uid in uids if has_caption.get(uid.lower())}


def read_asset_tags(asset: Path) -> list[str] | None:
    """Returns the tags in metadata/SHARD.json.gz of an `asset` in glbs/SHARD/, or None."""
    shard = asset.parent
    file = shard.parent.parent / "metadata" / f"{shard.name}.json.gz"
    return _read_shard_tags(file).get(asset.stem) if file.is_file() else None


def is_low_poly(tags: Collection[str]) -> bool:
    return any(re.search(r"(?<![a-z])low?[\W_]*poly", tag.lower()) for tag in tags)


@functools.lru_cache(maxsize=2)
def _read_shard_tags(file: Path) -> dict[str, list[str]]:
    def get_tag_name(tag: Any) -> str:
        return tag["name"] if isinstance(tag, dict) else tag

    try:
        entries = json.loads(gzip.decompress(file.read_bytes()))
        return {
            uid: list(map(get_tag_name, entry.get("tags") or [])) for uid, entry in entries.items()
        }
    except (OSError, EOFError, ValueError, KeyError, AttributeError) as error:
        raise CaviaError(f"{file} is corrupt, or not Objaverse's metadata.") from error
