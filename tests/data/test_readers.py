import gzip
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from PIL import ExifTags, Image

from cavia_jax.data.builder import BuildSettings, build_store, make_local_runner
from cavia_jax.data.clip import SceneDroppedError
from cavia_jax.data.readers import find_scenes
from cavia_jax.data.readers.images import open_frame
from cavia_jax.errors import CaviaError
from tests.curation.videos import save_video
from tests.data import layouts
from tests.data.footage import render_room

SQUARE_SETTINGS = BuildSettings(size=(120, 120))


@pytest.fixture(scope="module")
def footage():
    return render_room(frames=5, width=160, height=120)


def read_frames(source_format, source):
    [scene] = find_scenes(source_format, source)
    return [frame for clip in scene.read() for frame in clip.views[0].frames]


def interrupt_build(source_format, source, output_directory):
    """Runs every shard task of a build, and stops before the store is published."""

    def run_and_interrupt(tasks):
        make_local_runner()(tasks)
        raise KeyboardInterrupt

    scenes = find_scenes(source_format, source)
    with pytest.raises(KeyboardInterrupt):
        build_store(
            scenes, output_directory, SQUARE_SETTINGS, runner=run_and_interrupt, trust_cameras=True
        )


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_resumed_build_reads_corrected_cameras(footage, tmp_path, layout):
    source_format, write = layouts.LAYOUTS[layout]
    write(footage.with_poses(np.linalg.inv(footage.poses)), tmp_path / "download")
    interrupt_build(source_format, tmp_path / "download", tmp_path / "set")
    shutil.rmtree(tmp_path / "download")
    write(footage, tmp_path / "download")
    scenes = find_scenes(source_format, tmp_path / "download")
    [record] = build_store(scenes, tmp_path / "set", SQUARE_SETTINGS, trust_cameras=True).records(
        "train"
    )
    relative = np.linalg.inv(footage.poses[0]) @ footage.poses
    np.testing.assert_allclose(record.cameras.relative().camera_to_world, relative, atol=1e-5)


def test_resumed_build_reads_added_video(footage, tmp_path):
    for name in "abc":
        layouts.write_re10k_file(footage, tmp_path / f"download/{name}.txt", video=name)
    video = save_video(tmp_path / "download/a.mp4", list(map(np.asarray, footage.images)))
    shutil.copy(video, tmp_path / "download/b.mp4")
    interrupt_build("re10k", tmp_path / "download", tmp_path / "set")
    shutil.copy(video, tmp_path / "download/c.mp4")
    scenes = find_scenes("re10k", tmp_path / "download")
    store = build_store(scenes, tmp_path / "set", SQUARE_SETTINGS, trust_cameras=True)
    assert ([clip.name for clip in store.index["train"]], store.skipped) == (["a", "b", "c"], 0)


@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_every_layout_gives_same_clip(footage, tmp_path, layout):
    source_format, write = layouts.LAYOUTS[layout]
    write(footage, tmp_path / "my download")
    store = build_store(find_scenes(source_format, tmp_path), tmp_path / "set", SQUARE_SETTINGS)
    [record] = store.records("train")

    relative = np.linalg.inv(footage.poses[0]) @ footage.poses
    np.testing.assert_allclose(record.cameras.relative().camera_to_world, relative, atol=1e-5)
    cropped = (footage.intrinsics[:2] - [[0, 0, 20], [0, 0, 0]]) / 120
    np.testing.assert_allclose(record.cameras.intrinsics[:, :2], [cropped] * 5, atol=1e-6)
    for index, image in enumerate(footage.images):
        actual, expected = record.image(index), np.asarray(image, float)[:, 20:140]
        assert np.abs((actual - expected) @ [0.3, 0.59, 0.11]).mean() < 5  # video blurs the colours


def test_pixelsplat_keeps_split_with_or_without_index(footage, tmp_path):
    layouts.write_pixelsplat(footage, tmp_path, "train")
    layouts.write_pixelsplat(footage, tmp_path, "test", index=False)
    splits = {scene.name: scene.split for scene in find_scenes("pixelsplat", tmp_path)}
    assert splits == {"train/0a": "train", "test/0a": "test"}


def test_chunk_cannot_run_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with zipfile.ZipFile(tmp_path / "0.torch", "w") as archive:
        archive.writestr("0/data.pkl", pickle.dumps([DirectoryCreator()]))
    with pytest.raises(CaviaError, match=r"refused.*mkdir"):
        read_frames("pixelsplat", tmp_path)
    assert not (tmp_path / "made").exists()


def test_truncated_chunk_is_reported(footage, tmp_path):
    layouts.write_pixelsplat(footage, tmp_path)
    os.truncate(tmp_path / "train/000000.torch", 5000)
    with pytest.raises(CaviaError, match="truncated"):
        read_frames("pixelsplat", tmp_path)


def test_co3d_sequence_with_black_frame_is_dropped(footage, tmp_path):
    images = [*footage.images[:4], Image.new("RGB", footage.size)]
    layouts.write_co3d_category(
        tmp_path, {"a": (images, layouts.make_co3d_viewpoints(footage, True))}
    )
    with pytest.raises(SceneDroppedError, match="Frame 4 is black"):
        read_frames("co3d", tmp_path)


def test_co3d_sequences_are_filtered_by_quality_score(footage, tmp_path):
    scores = {"good": 0.51, "poor": 0.5, "unknown": None, "nan": float("nan")}
    viewpoints = list(layouts.make_co3d_viewpoints(footage, True))
    layouts.write_co3d_category(tmp_path, dict.fromkeys(scores, (footage.images, viewpoints)))
    rows = [{"sequence_name": name, "viewpoint_quality_score": s} for name, s in scores.items()]
    compressed = gzip.compress(json.dumps(rows).encode())
    (tmp_path / "apple/sequence_annotations.jgz").write_bytes(compressed)
    store = build_store(find_scenes("co3d", tmp_path), tmp_path / "set", SQUARE_SETTINGS)
    assert ([clip.name for clip in store.index["train"]], store.skipped) == (["apple/good"], 3)


def test_dl3dv_scene_without_cameras_is_listed_as_failed(footage, tmp_path):
    layouts.write_dl3dv(footage, tmp_path)
    shutil.copytree(tmp_path / "1K/0a1b/images_8", tmp_path / "1K/lost/images_8")
    store = build_store(find_scenes("dl3dv", tmp_path), tmp_path / "set", SQUARE_SETTINGS)
    row = json.loads((store.path / "skipped.jsonl").read_text())
    assert (row["scene"], row["failed"]) == ("1K/lost", True)
    assert "transforms.json" in row["reason"]


def test_misaligned_video_is_rejected(footage, tmp_path):
    layouts.write_re10k_cut_video(footage, tmp_path)
    layouts.write_re10k_file(footage, tmp_path / "train/0a.txt", step=1)
    with pytest.raises(CaviaError, match="9 frames for 5 cameras"):
        read_frames("re10k", tmp_path)


def test_video_that_ends_early_is_rejected(footage, tmp_path):
    layouts.write_re10k_whole_video(footage, tmp_path)
    layouts.write_re10k_file(footage, tmp_path / "RealEstate10K/train/0a.txt", step=4)
    with pytest.raises(CaviaError, match="no frame at"):
        read_frames("re10k", tmp_path)


def test_clips_of_one_youtube_video_share_group(footage, tmp_path):
    for name, video in (("a", "one"), ("b", "one"), ("c", "two")):
        layouts.write_re10k_file(footage, tmp_path / f"{name}.txt", video=video)
    assert [scene.group for scene in find_scenes("re10k", tmp_path)] == ["one", "one", "two"]


def test_incomplete_mvimgnet_scenes_are_listed_with_reasons(footage, tmp_path):
    layouts.write_mvimgnet(footage, tmp_path)
    for name, deleted_pattern in (
        ("b", "sparse/0/*"),
        ("c", "images/00[1-3]*"),
        ("d", "images/002*"),
    ):
        for file in shutil.copytree(tmp_path / "7/0a00b1", tmp_path / "7" / name).glob(
            deleted_pattern
        ):
            file.unlink()
    store = build_store(find_scenes("mvimgnet", tmp_path), tmp_path / "set", SQUARE_SETTINGS)
    assert [(clip.name, clip.length) for clip in store.index["train"]] == [
        ("7/0a00b1", 5),
        ("7/d", 4),
    ]
    no_model, no_images = map(json.loads, (store.path / "skipped.jsonl").read_text().splitlines())
    assert "no COLMAP model" in no_model["reason"]
    assert "3 of its 5 images are missing" in no_images["reason"]


def test_exif_orientation_applies_only_if_aspect_requires(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (60, 40)).save(tmp_path / "a.jpg", exif=exif)
    assert open_frame(tmp_path / "a.jpg", 60 / 40).size == (60, 40)
    assert open_frame(tmp_path / "a.jpg", 40 / 60).size == (40, 60)
    with pytest.raises(CaviaError, match="cropped or turned"):
        open_frame(tmp_path / "a.jpg", 1)


def test_wrong_format_error_names_expected_layout(footage, tmp_path):
    layouts.write_wildrgbd(footage, tmp_path)
    with pytest.raises(CaviaError, match=r"no co3d scenes.*frame_annotations"):
        find_scenes("co3d", tmp_path)
