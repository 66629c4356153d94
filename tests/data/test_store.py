import dataclasses
import json
import os
from functools import partial

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from cavia_jax.data.builder import BuildSettings, build_store, make_beam_runner, make_local_runner
from cavia_jax.data.clip import Clip, Scene, View
from cavia_jax.data.store import Store
from cavia_jax.errors import CaviaError
from tests.data.footage import (
    make_indexed_clip,
    make_indexed_image,
    make_scenes,
    read_frame_indices,
)

SMALL_SETTINGS = BuildSettings(size=(16, 16), test_fraction=0)


def make_small_scenes(count):
    return make_scenes(*(make_indexed_clip(3, seed=seed) for seed in range(count)))


def make_unreadable_scene(name):
    return Scene(name, partial(open, "no such file"))


def read_contents(store):
    records = store.records("train")
    return store.index, [(r.name, [*r.frames], r.cameras.camera_to_world.tolist()) for r in records]


def test_record_stores_every_clip_kind(tmp_path):
    valid_mask = np.arange(16) < np.full((16, 1), 5)
    photos = View(
        [make_indexed_image(3), make_indexed_image(4, 48)], masks=[Image.fromarray(valid_mask)] * 2
    )
    dynamic = make_indexed_clip(4, "dynamic", views=3)
    rgba_view = View([Image.new("RGBA", (16, 16), (200, 0, 0, 128))] * 4, dynamic.views[0].cameras)
    clips = Clip([photos], "photos"), dynamic, Clip([rgba_view], "monocular")
    store = build_store(make_scenes(*clips), tmp_path, SMALL_SETTINGS)

    unposed, synchronized, transparent = store.records("train")
    assert (unposed.kind, unposed.cameras, unposed.length) == ("photos", None, 2)
    np.testing.assert_array_equal(unposed.decode_mask(1), valid_mask)
    assert (synchronized.views, synchronized.length, synchronized.has_alpha) == (3, 4, False)
    assert read_frame_indices(synchronized.image(9)) == 9
    np.testing.assert_array_equal(
        synchronized.cameras.camera_to_world[8:], dynamic.views[2].cameras.camera_to_world
    )
    np.testing.assert_allclose(transparent.image(0, (0, 0, 100))[0, 0], [100, 0, 50], atol=1)


def test_tfds_reads_store(tmp_path):
    build_store(make_small_scenes(9), tmp_path, SMALL_SETTINGS)
    builder = tfds.builder_from_directory(tmp_path)
    assert str(builder.version) == "1.0.0"
    example = builder.as_data_source("train")[8]
    assert (example["name"], len(example["frames"])) == (b"scene8", 3)
    poses = make_indexed_clip(3, seed=8).views[0].cameras.camera_to_world
    np.testing.assert_array_equal(example["camera_to_world"], poses)


def test_long_videos_are_cut_and_short_ones_dropped(tmp_path):
    long_clip = make_indexed_clip(25)
    settings = dataclasses.replace(SMALL_SETTINGS, min_frames=5, max_frames=10)
    store = build_store(make_scenes(long_clip, *[make_indexed_clip(4)] * 3), tmp_path, settings)
    records = list(store.records("train"))
    assert ([record.length for record in records], store.skipped) == ([8, 8, 9], 3)
    assert read_frame_indices(records[2].image(0)) == 16
    np.testing.assert_array_equal(
        records[2].cameras.positions, long_clip.views[0].cameras.positions[16:]
    )


def test_splits_are_by_group_and_stable_when_scenes_are_added(tmp_path):
    settings = dataclasses.replace(SMALL_SETTINGS, max_frames=4, test_fraction=0.3)
    scenes = [
        dataclasses.replace(scene, group=f"house {index // 2}")
        for index, scene in enumerate(make_scenes(*[make_indexed_clip(5)] * 40))
    ]
    test_groups = []
    for count in (20, 40):
        store = build_store(scenes[:count], tmp_path / str(count), settings)
        groups = [int(clip.name[5:].partition("[")[0]) // 2 for clip in store.index["test"]]
        assert all(groups.count(group) == 4 for group in groups)  # two scenes of two pieces
        test_groups.append(set(groups))
    assert 2 <= len(test_groups[1]) <= 11
    assert test_groups[0] == {group for group in test_groups[1] if group < 10}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"frames": [make_indexed_image(0)] * 2}, "2 frames for 3 cameras"),
        ({"frames": [make_indexed_image(0)] * 4}, "more frames than"),
        ({"cameras": None}, "needs cameras"),
        ({"cameras": make_indexed_clip(3, seed=1).views[0].cameras}, "start at one pose"),
    ],
)
def test_invalid_scene_is_skipped_and_listed(tmp_path, change, cause):
    view = make_indexed_clip(3).views[0]
    bad = Clip([view, dataclasses.replace(view, **change)], "dynamic")
    store = build_store(
        [*make_small_scenes(2), *make_scenes(bad, prefix="bad")], tmp_path, SMALL_SETTINGS
    )
    row = json.loads((tmp_path / "skipped.jsonl").read_text())
    assert (len(store.index["train"]), row["scene"], row["failed"]) == (2, "bad0", True)
    assert cause in row["reason"]


@pytest.mark.parametrize("is_fixed", [True, False])
def test_build_with_too_many_failures_is_recoverable(tmp_path, is_fixed):
    scenes = [
        *make_small_scenes(1),
        make_unreadable_scene("scene1"),
        make_unreadable_scene("scene2"),
    ]
    with pytest.raises(CaviaError, match=r"2 of 3 scenes failed.*no such file"):
        build_store(scenes, tmp_path, SMALL_SETTINGS)
    with pytest.raises(CaviaError, match="has not finished"):
        Store.open(tmp_path)
    store = build_store(
        make_small_scenes(3) if is_fixed else scenes,
        tmp_path,
        SMALL_SETTINGS,
        max_failures=1 - is_fixed / 2,
    )
    assert len(store.index["train"]) == (3 if is_fixed else 1)


def test_failed_build_restarts_at_another_size(tmp_path):
    scenes = make_scenes(*(make_indexed_clip(3, size=size) for size in (32, 16, 16)))
    with pytest.raises(CaviaError, match=r"2 of 3 scenes failed.*too small") as caught:
        build_store(scenes, tmp_path, dataclasses.replace(SMALL_SETTINGS, size=(32, 32)))
    assert " --" not in str(caught.value)
    assert "--enlarge" in caught.value.hint
    assert "--enlarge" in (tmp_path / "skipped.jsonl").read_text()
    records = build_store(scenes, tmp_path, SMALL_SETTINGS).records("train")
    assert [record.image(0).shape for record in records] == [(16, 16, 3)] * 3


def test_small_photo_is_dropped_with_its_mask(tmp_path, caplog):
    photos = [make_indexed_image(index, size) for index, size in enumerate((16, 15, 40))]
    masks = [Image.new("1", (1, 1), value) for value in (1, 1, 0)]
    scenes = make_scenes(Clip([View(photos, masks=masks)], "photos"))
    [record] = build_store(scenes, tmp_path, SMALL_SETTINGS).records("train")
    assert [(read_frame_indices(record.image(i)), record.decode_mask(i).any()) for i in (0, 1)] == [
        (0, 1),
        (2, 0),
    ]
    assert "left out for that: 1 of 3" in caplog.text


def test_unreadable_source_is_rejected_before_writing(tmp_path):
    with pytest.raises(CaviaError, match=r"No scene can be read \(50 tried\)"):
        build_store([make_unreadable_scene(str(index)) for index in range(500)], tmp_path / "set")
    assert not any(tmp_path.iterdir())


def test_interrupted_build_resumes(tmp_path):
    def interrupt(tasks):
        for task in tasks[:2]:
            task()
        with pytest.raises(CaviaError, match="in use by another process"):
            build_store(scenes, output_directory, SMALL_SETTINGS)
        raise KeyboardInterrupt

    scenes, output_directory = make_small_scenes(20), tmp_path / "set"
    with pytest.raises(KeyboardInterrupt):
        build_store(scenes, output_directory, SMALL_SETTINGS, runner=interrupt)
    with pytest.raises(CaviaError, match="has not finished"):
        Store.open(output_directory)
    assert not (output_directory / "dataset_info.json").exists()
    with pytest.raises(CaviaError, match="other scenes or settings"):
        build_store(scenes, output_directory, BuildSettings(size=(8, 8)))
    with pytest.raises(CaviaError, match="other scenes or settings"):
        build_store(scenes, output_directory, SMALL_SETTINGS, reader_options=["a segmenter"])

    resumed = build_store(
        [*(make_unreadable_scene(s.name) for s in scenes[:16]), *scenes[16:]],
        output_directory,
        SMALL_SETTINGS,
    )
    assert read_contents(resumed) == read_contents(
        build_store(scenes, tmp_path / "unbroken", SMALL_SETTINGS)
    )
    with pytest.raises(CaviaError, match="already exists"):
        build_store(scenes, output_directory, SMALL_SETTINGS)


def test_resumed_build_deletes_temporary_files_of_killed_worker(tmp_path):
    stale_file = tmp_path / "unfinished/.part-00000.train.partial-0123abcd"

    def interrupt(tasks):
        stale_file.write_text("incomplete")
        raise KeyboardInterrupt

    def resume(tasks):
        assert not stale_file.exists()
        make_local_runner()(tasks)

    with pytest.raises(KeyboardInterrupt):
        build_store(make_small_scenes(2), tmp_path, SMALL_SETTINGS, runner=interrupt)
    assert (
        len(
            build_store(make_small_scenes(2), tmp_path, SMALL_SETTINGS, runner=resume).index[
                "train"
            ]
        )
        == 2
    )


@pytest.mark.parametrize("backend", ["processes", "beam"])
def test_every_runner_writes_same_clips(tmp_path, backend):
    if backend == "beam":
        pytest.importorskip("apache_beam")
    runner = make_beam_runner("FnApiRunner") if backend == "beam" else make_local_runner(2)
    scenes = [*make_small_scenes(10), make_unreadable_scene("bad")]
    actual = build_store(scenes, tmp_path / backend, SMALL_SETTINGS, runner=runner)
    assert read_contents(actual) == read_contents(
        build_store(scenes, tmp_path / "here", SMALL_SETTINGS)
    )
    assert actual.skipped == 1


def test_corruption_and_newer_format_are_reported(tmp_path):
    [shard] = build_store(make_small_scenes(2), tmp_path, SMALL_SETTINGS).shards
    with (tmp_path / shard).open("r+b") as file:
        file.seek(500)
        file.write(b"damage")
    with pytest.raises(CaviaError, match="clip 0 is missing or corrupt"):
        Store.open(tmp_path).records("train")[0]
    os.truncate(tmp_path / shard, 100)
    with pytest.raises(CaviaError, match=f"{shard} is missing or corrupt"):
        Store.open(tmp_path)
    (tmp_path / "store.json").write_text('{"format_version": 2}')
    with pytest.raises(CaviaError, match="upgrade"):
        Store.open(tmp_path)
