"""`cavia render` with real Blender."""

import gzip
import json
import os

import cv2
import numpy as np
import pytest
from PIL import Image

from cavia_jax.cli import main
from cavia_jax.curation.objects.blender import find_blender, open_blender
from cavia_jax.curation.objects.gltf import Gltf
from cavia_jax.data.store import Store
from tests.conftest import ROOT
from tests.curation.shapes import (
    Box,
    decode_rgba,
    needs_blender,
    project_points,
    read_report,
    write_glb,
)

# Another Blender, or a Python with bpy, can be put through the same tests.
BLENDER_OVERRIDE = os.environ.get("CAVIA_TEST_BLENDER")
QUICK_OPTIONS = [
    "--size",
    "32",
    "--samples",
    "1",
    "--orbit-frames",
    "3",
    "--frames",
    "5",
    "--views",
    "2",
]


def run_render(*arguments):
    blender_options = ["--blender", BLENDER_OVERRIDE] if BLENDER_OVERRIDE else []
    main(
        ["render", *blender_options, "--workers", "1", "--test-fraction", "0", *map(str, arguments)]
    )


def normalize_points(points, candidate):
    return (points - np.array(candidate["placement"]["centre"])) / candidate["placement"]["radius"]


@needs_blender
@pytest.mark.parametrize("engine", ["cycles", pytest.param("eevee", marks=pytest.mark.slow)])
def test_projected_points_match_render_in_every_frame(tmp_path, engine):
    positions = np.array([[130, 20, -40], [100, 45, -30], [105, 15, -10]], float)
    speed = np.array([[0, 0, 0], [0, 0, 0], [-12, 30, 9]], float)
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    boxes = [
        Box(tuple(position), 2.5, color) for position, color in zip(positions, colors, strict=True)
    ]
    write_glb(tmp_path / "in/still.glb", *boxes)
    move = {0.3: positions[2], 1.3: positions[2] + speed[2]}
    write_glb(tmp_path / "in/moving.glb", *boxes[:2], boxes[2]._replace(moves=[move]))
    counts = (6, 3, 5) if engine == "cycles" else (2, 2, 2)
    options = "--size 96x128 --samples 16 --orbit-frames {} --views {} --frames {}".format(*counts)
    skip = ["--skip", "several_objects,coverage", "--skip", "Little-Motion"]
    run_render(
        tmp_path / "in", "--out", tmp_path / "set", "--engine", engine, *options.split(), *skip
    )

    rows, (moving, static) = (
        read_report(tmp_path / "set"),
        Store.open(tmp_path / "set").records("train"),
    )
    assert (static.kind, moving.kind) == ("static", "dynamic")
    assert (static.length, moving.views, moving.length) == counts
    pixels = np.stack(np.meshgrid(np.arange(128), np.arange(96)), -1) + 0.5
    for record, row in ((static, rows["still"]), (moving, rows["moving"])):
        [candidate] = row["measurements"]
        elapsed = np.tile(np.arange(record.length) * candidate.get("stride", 0) / 24, record.views)
        points = normalize_points(positions + elapsed[:, None, None] * speed, candidate)
        expected = project_points(points, record.cameras, (96, 128))
        frames = decode_rgba(record).astype(float)
        assert not frames[:, [0, -1], :, 3].any()
        assert not frames[:, :, [0, -1], 3].any()
        weights = frames[..., :3] * frames[..., 3:]
        actual = np.einsum("fyxc,yxp->fcp", weights, pixels) / weights.sum((1, 2))[..., None]
        gaps = np.linalg.norm(expected - np.roll(expected, 1, axis=1), axis=-1).min(1)
        errors = np.linalg.norm(actual - expected, axis=-1)[gaps > 12]  # none hides another
        print(f"{engine}, {record.kind}: at most {errors.max():.2f} px in {len(errors)} frames")
        assert len(errors) >= len(frames) / 2
        assert errors.max() < 0.3


@needs_blender
def test_each_asset_is_kept_or_dropped_for_expected_reason(tmp_path, capsys):
    origin = (0, 0, 0)
    sway, rest = {0: origin, 0.17: (0.3, 0, 0)}, {0: origin, 0.17: origin}
    assets = {
        "kept": [Box(), Box((0, 0.7, 0), 0.5)],
        "no_caption": [Box()],
        "low_poly": [Box()],
        "several_objects": [Box(), Box((2, 0, 0))],
        "coverage": [Box(size=(0.03, 1, 0.03))],
        "leaves_frame": [Box(moves=[{0: origin, 0.17: (9, 0, 0)}])],
        "sudden_motion": [Box(moves=[{0: origin, 0.09: origin, 0.1: (1, 0, 0), 0.17: (1, 0, 0)}])],
        "little_motion": [Box(moves=[rest])],
        "second_try": [Box(moves=[rest, sway])],
    }
    shard = tmp_path / "objaverse/glbs/000-000"
    for name, boxes in assets.items():
        write_glb(shard / f"{name}.glb", *boxes)
    write_glb(shard / "no_texture.GLB", Box(), textured=False)
    (shard / "error.glb").write_bytes((shard / "kept.glb").read_bytes()[:-40])
    tags = {name: {"tags": [{"name": "toy"}]} for name in (*assets, "no_texture")}
    tags["low_poly"]["tags"].append({"name": "Low-Poly"})
    (tmp_path / "objaverse/metadata").mkdir()
    metadata = tmp_path / "objaverse/metadata/000-000.json.gz"
    metadata.write_bytes(gzip.compress(json.dumps(tags).encode()))
    captions = tmp_path / "cap3d.csv"
    captions.write_text("".join(f'{name},"A box, red"\n' for name in tags if name != "no_caption"))

    run_render(
        tmp_path / "objaverse",
        "--captions",
        captions,
        "--out",
        output_directory := tmp_path / "set",
        *QUICK_OPTIONS,
    )
    rows = read_report(output_directory)
    assert {name: row["reasons"] for name, row in rows.items()} == {
        name: [] if name in ("kept", "second_try") else [name] for name in (*tags, "error")
    }
    assert "truncated" in rows["error"]["error"]
    assert [candidate["animation"] for candidate in rows["second_try"]["measurements"]] == [0, 1]
    assert [clip.kind for clip in Store.open(output_directory).index["train"]] == [
        "static",
        "dynamic",
    ]
    assert list(rows["second_try"]["not_run"]) == ["lpips"]
    assert "lpips did not run" in capsys.readouterr().out
    summary = json.loads((output_directory / "summary.json").read_text())
    assert [step["left"] for step in summary["funnel"]] == [11, 10, 9, 8, 7, 6, 5, 4, 2, 2]
    assert (output_directory / "summary.png").read_bytes().startswith(b"\x89PNG")


@needs_blender
def test_gltf_with_external_buffer_renders_in_its_color(tmp_path):
    glb = Gltf.read(write_glb(tmp_path / "a.glb", Box(moves=[{0: (0, 0, 0), 1: (1, 0, 0)}])))
    (directory := tmp_path / "50% é").mkdir()
    (directory / "a b.bin").write_bytes(glb.binary[8:])
    glb.document["buffers"][0]["uri"] = "a%20b.bin"
    (directory / "a.gltf").write_text(json.dumps(glb.document), encoding="utf-8-sig")
    run_render(directory, "--kind", "static", "--out", tmp_path / "set", *QUICK_OPTIONS)
    [record] = Store.open(tmp_path / "set").records("train")
    assert record.kind == "static"
    np.testing.assert_allclose(record.image(0)[16, 16], Box().color, atol=2)


@needs_blender
def test_unrenderable_assets_fail_and_can_be_retried(tmp_path):
    (directory := tmp_path / "in").mkdir()
    asset = json.loads((ROOT / "tests/cases/missing_texture.gltf").read_text())
    (directory / "missing.gltf").write_text(json.dumps(asset))
    (directory / "damaged.gltf").write_text(json.dumps(asset | {"images": [{"uri": "bad.png"}]}))
    (directory / "bad.png").write_text("not a picture")
    draco = "KHR_draco_mesh_compression"
    asset |= {"images": [{"uri": "bad.png"}], "extensionsUsed": [draco]}
    packed = {"bufferView": 0, "attributes": {"POSITION": 0, "TEXCOORD_0": 1}}
    asset["meshes"][0]["primitives"][0]["extensions"] = {draco: packed}
    (directory / "draco.gltf").write_text(json.dumps(asset))
    with pytest.raises(SystemExit, match="3 of 3 inputs failed"):
        run_render(directory, "--out", output_directory := tmp_path / "set", *QUICK_OPTIONS)
    errors = {name: row["error"] for name, row in read_report(output_directory).items()}
    assert "not_here.png, which is missing" in errors["missing"]
    assert "cannot be decoded" in errors["damaged"]
    assert "compressed with Draco" in errors["draco"]

    Image.new("RGB", (4, 4), (0, 200, 0)).save(directory / "not_here.png")
    run_render(directory / "missing.gltf", "--out", output_directory, *QUICK_OPTIONS)
    red, green, _ = (
        Store.open(output_directory).records("train")[0].image(0, (0, 0, 0)).mean((0, 1))
    )
    assert green > 3 * red


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.glb"], "absent.glb does not exist"),
        (["empty"], "holds no .glb"),
        (["a.glb", "--blender", "no-such-program"], "apt install blender"),
        (["a.glb", "--blender", "false"], "does not work"),
        pytest.param(["a.glb", "--size", "8"], "16 pixels", marks=needs_blender),
        pytest.param(["a.glb", "--captions", "a.glb"], "a.glb", marks=needs_blender),
        pytest.param(["a.glb", "--lpips", "empty"], "no alexnet", marks=needs_blender),
    ],
)
def test_invalid_input_is_rejected_before_any_output(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_glb(tmp_path / "a.glb", Box())
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match=message):
        run_render(*arguments, "--out", "set")
    assert not (tmp_path / "set").exists()


@needs_blender
@pytest.mark.slow
def test_real_assets_are_filtered_and_match_their_meshes(samples, tmp_path):
    small = ["--size", 128, "--samples", 8, "--orbit-frames", 6, "--views", 2]
    run_render(samples / "glb", "--out", tmp_path, *small)
    rows = read_report(tmp_path)
    assert {name: row["reasons"] for name, row in rows.items()} == {
        "CesiumMilkTruck": ["little_motion"],  # only its wheels turn
        "Duck": [],
        "Fox": [],
        "cakeBirthday": ["no_texture"],
        "phoenix_bird": ["sudden_motion"],  # its wings snap from up to down in one frame
    }
    # The silhouette of the skinned mesh at each frame's time is that of the picture.
    with open_blender(find_blender(BLENDER_OVERRIDE)) as blender:
        for record, name in zip(
            Store.open(tmp_path).records("train"), ("Duck", "Fox"), strict=True
        ):
            gltf, [candidate] = Gltf.read(samples / f"glb/{name}.glb"), rows[name]["measurements"]
            blender.load(gltf, next(iter(gltf.animations), None))
            poses, faces = zip(*map(blender.read_mesh, candidate.get("times", [0])), strict=True)
            points = normalize_points(np.array(poses * record.views), candidate)
            pixels = project_points(points, record.cameras, (128, 128))
            frames = zip(pixels[:, faces[0]], decode_rgba(record)[..., 3], strict=True)
            error = max(
                np.abs(
                    compute_silhouette_quantiles(alpha)
                    - compute_silhouette_quantiles(rasterize_triangles(p))
                ).max()
                for p, alpha in frames
            )
            print(f"{name}: the silhouette is within {error:.2f} px")
            assert error < 1


def rasterize_triangles(triangles, supersampling=16):
    """Returns the alpha of `triangles` [T, 3, 2] in a frame of 128×128 pixels."""
    canvas = np.zeros((128 * supersampling,) * 2, np.uint8)
    for corners in np.int32(triangles * supersampling):
        cv2.fillConvexPoly(canvas, corners, 255)
    return cv2.resize(canvas, (128, 128), interpolation=cv2.INTER_AREA)


def compute_silhouette_quantiles(alpha):
    """Returns the columns and rows at the 1%, 25%, 50%, 75% and 99% quantiles of `alpha`."""
    cumulative = (np.r_[0, alpha.sum(axis).cumsum()] / alpha.sum() for axis in (0, 1))
    return np.array([np.interp([0.01, 0.25, 0.5, 0.75, 0.99], p, range(129)) for p in cumulative])


@needs_blender
def test_resumed_render_uses_replaced_texture(tmp_path):
    document = Gltf.read(write_glb(tmp_path / "box.glb", Box()))
    (tmp_path / "box.bin").write_bytes(document.binary[8:])  # without the chunk's header
    document.document["buffers"][0]["uri"] = "box.bin"
    document.document["images"] = [{"uri": "my%20texture.png"}]
    (tmp_path / "box.gltf").write_text(json.dumps(document.document))
    (tmp_path / "broken.glb").touch()
    arguments = [tmp_path / "box.gltf", tmp_path / "broken.glb", "--out", tmp_path / "set"]

    Image.new("RGB", (2, 2), "red").save(tmp_path / "my texture.png")
    with pytest.raises(SystemExit, match="1 of 2 inputs failed"):
        run_render(*arguments, *QUICK_OPTIONS, "--max-failures", 0)
    Image.new("RGB", (2, 2), "blue").save(tmp_path / "my texture.png")
    run_render(*arguments, *QUICK_OPTIONS)
    [record] = Store.open(tmp_path / "set").records("train")
    np.testing.assert_allclose(decode_rgba(record)[0, 16, 16], [0, 0, 255, 255], atol=30)
