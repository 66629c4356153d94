"""glTF files of boxes, written without the package, and a reader of the report."""

import io
import itertools
import json
import shutil
import struct
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

needs_blender = pytest.mark.skipif(not shutil.which("blender"), reason="Blender is not installed")

CORNERS = np.array(list(itertools.product([-0.5, 0.5], repeat=3)))
_FACES = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
TRIANGLES = np.array([t for a, b, c, d in _FACES for t in ((a, b, c), (a, c, d))])


class Box(NamedTuple):
    position: tuple = (0, 0, 0)
    size: float | tuple = 1
    color: tuple = (200, 120, 40)
    moves: tuple = ()  # for each animation, {seconds: position}


def write_glb(file, *boxes, textured=True):
    """Writes `boxes` to a GLB `file`. They are unlit, so each renders in exactly its colour."""
    keys = "bufferViews accessors images textures materials meshes nodes"
    gltf, binary = {key: [] for key in keys.split()}, bytearray()

    def add(key, **entry):
        gltf[key].append(entry)
        return len(gltf[key]) - 1

    def add_buffer_view(data):
        index = add("bufferViews", buffer=0, byteOffset=len(binary), byteLength=len(data))
        binary.extend(data + b"\0" * (-len(data) % 4))
        return index

    def add_accessor(values, dtype="<f4"):
        values = np.array(values, dtype).reshape(len(values), -1)
        return add(
            "accessors",
            bufferView=add_buffer_view(values.tobytes()),
            componentType={"<f4": 5126, "<u4": 5125}[dtype],
            type=("SCALAR", "VEC2", "VEC3")[values.shape[1] - 1],
            count=len(values),
            min=values.min(0).tolist(),
            max=values.max(0).tolist(),
        )

    animations = {}
    for box in boxes:
        Image.new("RGB", (2, 2), box.color).save(png := io.BytesIO(), "PNG")
        image = add("images", bufferView=add_buffer_view(png.getvalue()), mimeType="image/png")
        pbr = {"baseColorTexture": {"index": add("textures", source=image)}} if textured else {}
        material = add(
            "materials", pbrMetallicRoughness=pbr, extensions={"KHR_materials_unlit": {}}
        )
        points = {
            "POSITION": add_accessor(CORNERS * box.size),
            "TEXCOORD_0": add_accessor(CORNERS[:, :2]),
        }
        indices = add_accessor(TRIANGLES.ravel(), "<u4")
        primitive = {"attributes": points, "indices": indices, "material": material}
        node = add(
            "nodes", mesh=add("meshes", primitives=[primitive]), translation=list(box.position)
        )
        for index, move in enumerate(box.moves):
            entry = animations.setdefault(index, {"samplers": [], "channels": []})
            target = {"node": node, "path": "translation"}
            entry["channels"].append({"sampler": len(entry["samplers"]), "target": target})
            entry["samplers"].append(
                {"input": add_accessor(list(move)), "output": add_accessor(list(move.values()))}
            )
    if animations:
        gltf["animations"] = list(animations.values())
    gltf |= {
        "asset": {"version": "2.0"},
        "extensionsUsed": ["KHR_materials_unlit"],
        "scenes": [{"nodes": list(range(len(boxes)))}],
        "buffers": [{"byteLength": len(binary)}],
    }
    text = json.dumps(gltf).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text
    chunks += struct.pack("<I4s", len(binary), b"BIN\0") + binary
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)
    return file


def project_points(points, cameras, size):
    """Returns pixels [F, N, 2] for `points` [F or 1, N, 3]. The first pixel's centre is at 0.5."""
    to_camera = np.linalg.inv(cameras.camera_to_world)
    camera_points = points @ to_camera[:, :3, :3].swapaxes(1, 2) + to_camera[:, None, :3, 3]
    assert (camera_points[..., 2] > 0).all()
    pixels = camera_points @ cameras.intrinsics.swapaxes(1, 2)
    return pixels[..., :2] / pixels[..., 2:] * size[::-1]


def decode_rgba(record):
    return np.array([Image.open(io.BytesIO(frame)) for frame in record.frames])


def read_report(directory):
    """Returns the rows of the report in `directory`, by the stem of their source file."""
    rows = map(json.loads, (directory / "report.jsonl").read_text().splitlines())
    return {row["source"].rpartition("/")[2].partition(".")[0]: row for row in rows}
