"""Reads a glTF file's metadata without Blender, and rewrites the file for import."""

import json
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from cavia_jax.errors import CaviaError

SUFFIXES = (".glb", ".gltf")
MAX_BYTES = 2**31
_HEADER = struct.Struct("<4sIII4s")  # the file's magic, version and length; its first chunk's


class Animation(NamedTuple):
    """One animation of a glTF file."""

    number: int  # its index in the file
    name: str
    start: float  # seconds
    duration: float


@dataclass(frozen=True)
class Gltf:
    """A parsed .gltf or .glb file."""

    file: Path
    document: dict[str, Any]
    binary: bytes  # the chunks after the document

    @classmethod
    def read(cls, file: Path) -> "Gltf":
        if file.stat().st_size > MAX_BYTES:
            raise CaviaError(f"{file.name} is over {MAX_BYTES / 2**30:.0f} GiB.")
        text, binary = file.read_bytes(), b""
        if text.startswith(b"glTF") and len(text) >= _HEADER.size:
            _, _, length, document_length, _ = _HEADER.unpack_from(text)
            if length > len(text):
                raise CaviaError(f"{file.name} is truncated: {len(text):,} of {length:,} bytes.")
            end = _HEADER.size + document_length
            text, binary = text[_HEADER.size : end], text[end:length]
        try:
            document = json.loads(text)
            if str(document["asset"]["version"]).startswith("2"):
                return cls(file, document, binary)
        except (ValueError, KeyError, TypeError):
            pass
        raise CaviaError(f"{file.name} is not a glTF 2 file.")

    @property
    def texture_count(self) -> int:
        """The number of distinct textures that the meshes' materials use."""
        primitives = [
            primitive
            for mesh in self.document.get("meshes", [])
            for primitive in mesh["primitives"]
        ]
        materials = {primitive["material"] for primitive in primitives if "material" in primitive}
        return len(
            {t for m in materials for t in _find_texture_indices(self.document["materials"][m])}
        )

    @property
    def animations(self) -> list[Animation]:
        """The animations of non-zero duration. One with a single keyframe is only a pose."""
        animations = []
        for index, animation in enumerate(self.document.get("animations", [])):
            keyframe_accessors = [
                self.document["accessors"][sampler["input"]] for sampler in animation["samplers"]
            ]
            start = min((key.get("min", [0])[0] for key in keyframe_accessors), default=0)
            end = max((key.get("max", [0])[0] for key in keyframe_accessors), default=0)
            if end > start:
                animations.append(Animation(index, animation.get("name", ""), start, end - start))
        return animations

    @property
    def external_files(self) -> list[Path]:
        """The files that hold its buffers and images."""
        entries = [*self.document.get("buffers", []), *self.document.get("images", [])]
        return list(filter(None, map(self._get_external_file, entries)))

    def write(self, file: Path, animation: Animation | None) -> None:
        """Writes a GLB `file` with only `animation`, since Blender versions pick different ones."""
        document = {key: value for key, value in self.document.items() if key != "animations"}
        if animation:
            document["animations"] = [self.document["animations"][animation.number]]
        for key in document.keys() & {"buffers", "images"}:
            document[key] = [self._with_absolute_uri(entry) for entry in document[key]]
        text = json.dumps(document).encode()
        text += b" " * (-len(text) % 4)
        length = _HEADER.size + len(text) + len(self.binary)
        file.write_bytes(_HEADER.pack(b"glTF", 2, length, len(text), b"JSON") + text + self.binary)

    def _get_external_file(self, entry: dict[str, Any]) -> Path | None:
        """Returns the file of a buffer or image `entry`, or None if its data is embedded."""
        uri = entry.get("uri", "data:")
        return None if uri.startswith("data:") else self.file.parent / unquote(uri)

    def _with_absolute_uri(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Returns a buffer or image `entry` with an absolute URI, whose file must exist."""
        if not (file := self._get_external_file(entry)):
            return entry
        if not file.is_file():
            raise CaviaError(f"{self.file.name} needs the file {entry['uri']}, which is missing.")
        return entry | {"uri": f"{quote(str(self.file.absolute().parent))}/{entry['uri']}"}


def _find_texture_indices(values: dict[str, Any]) -> Iterator[int]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from [value["index"]] if key.endswith("Texture") else _find_texture_indices(value)
