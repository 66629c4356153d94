import dataclasses
import json

import cv2
import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras.path import Unit
from cavia_jax.cameras.presets import preset
from cavia_jax.data import schema
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.clip import Clip, Scene, View
from cavia_jax.data.matching import measure_inverse_depths
from cavia_jax.data.packing import Packer
from cavia_jax.data.record import to_records
from cavia_jax.evaluation.baselines import scale_to_scene
from cavia_jax.training.config import read_config
from cavia_jax.training.workdir import (
    adopt_stored_values,
    check_workdir,
    describe_run,
    write_run_record,
)

SIZE = (128, 128)
PATH = preset("truck-right:0.4+dolly-in:0.6", 7)  # before a wall at depth 3
TEXTURE = cv2.resize(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype="u1"), SIZE)


def render_wall(path):
    intrinsics = np.diag([*SIZE, 1]) @ path.intrinsics[0]
    for position in path.positions:
        homography = np.eye(3) - np.outer(position, [0, 0, 1 / 3])
        yield cv2.warpPerspective(
            TEXTURE, intrinsics @ homography @ np.linalg.inv(intrinsics), SIZE
        )


def make_clip(cameras, frames=None):
    return Clip([View(list(map(Image.fromarray, frames or render_wall(PATH))), cameras)])


def pack_positions(record, unit, start=0):
    sample = Packer(1, 3, SIZE, unit=unit).pack(record, start + np.arange(3)[None], (0, 0, 0))
    return sample["camera_to_world"][0, :, :3, 3]


@pytest.mark.parametrize("factor", [0.01, 40])
def test_samples_put_scene_at_pivot_in_any_unit(factor):
    (record,) = to_records(make_clip(PATH.scaled(factor)), "wall", SIZE, 300)
    for start in (0, 4):
        expected = PATH[start : start + 3].relative().scaled(3 / (3 - PATH.positions[start, 2]))
        actual = pack_positions(record, Unit(), start)
        np.testing.assert_allclose(actual, expected.positions, rtol=0.05, atol=1e-6)
    assert np.linalg.norm(pack_positions(record, Unit(normalized=True))[-1]) == pytest.approx(1)


def test_build_stores_what_an_older_store_measures_on_demand(tmp_path):
    scenes = [Scene("wall", lambda: [make_clip(PATH.scaled(5))], "train")]
    store = build_store(scenes, tmp_path / "set", BuildSettings(SIZE), trust_cameras=True)
    record = store.records("train")[0]
    assert 1 / record.inverse_depths[0, 1] == pytest.approx(15, rel=0.03)
    older = schema.deserialize(schema.serialize(dataclasses.replace(record, inverse_depths=None)))
    assert older.inverse_depths is None
    np.testing.assert_array_equal(pack_positions(older, Unit()), pack_positions(record, Unit()))


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_warp_run_resumes_at_the_scale_it_began_with(tmp_path, is_earlier_release):
    scenes = [Scene("wall", lambda: [make_clip(PATH.scaled(5))], "train")]
    build_store(scenes, tmp_path / "set", BuildSettings(SIZE), trust_cameras=True)
    config = read_config("footage", {"data_dir": str(tmp_path / "set"), "frames": 7})
    experiment = config.experiment.open(config)
    record = describe_run(experiment)
    if is_earlier_release:
        del record["config"]["scene_scale"]
    workdir = tmp_path / "run"
    (workdir / "model").mkdir(parents=True)
    (workdir / "config.json").write_text(json.dumps(record))

    for _ in range(2):  # a resumed run rewrites its record
        resumed = adopt_stored_values(experiment, workdir)
        check_workdir(workdir, resumed)
        write_run_record(workdir, describe_run(resumed))
        poses = resumed.streams("train")[0].get_batch(np.arange(1))["camera_to_world"]
        travel = np.linalg.norm(poses[0, 0, -1, :3, 3])
        assert travel == pytest.approx(1) if is_earlier_release else 0.68 < travel < 0.95


def test_tripod_with_drifting_poses_does_not_travel():
    (record,) = to_records(make_clip(PATH, [TEXTURE] * 7), "tripod", SIZE, 300)
    assert np.abs(pack_positions(record, Unit())).max() < 1e-3


def test_clip_without_matches_falls_back_to_normalization():
    (record,) = to_records(make_clip(PATH, [0 * TEXTURE] * 7), "black", SIZE, 300)
    assert np.isnan(measure_inverse_depths(record)[:, 1]).all()
    assert np.linalg.norm(pack_positions(record, Unit())[-1]) == pytest.approx(1)


def test_warp_baseline_measures_reference_without_recorded_scale():
    cameras = PATH.scaled(7)
    (actual,) = scale_to_scene([cameras], np.stack(list(render_wall(PATH))))
    np.testing.assert_allclose(actual.positions, PATH.positions, rtol=0.05, atol=1e-9)
