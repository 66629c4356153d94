from pathlib import Path

import numpy as np
import pytest

from cavia_jax import CaviaError
from cavia_jax.cameras.files import write_cameras
from cavia_jax.cameras.moves import FIELD_OF_VIEW
from cavia_jax.cameras.path import Unit
from cavia_jax.cameras.presets import preset
from cavia_jax.cameras.resolve import resolve_cameras
from tests.cameras.geometry import assert_cameras_close, make_path_through, sample_path

SQUARE = (64, 64)
WALK = make_path_through([(5, 5, 5), (5, 5, 13)])


def get_final_positions(specs, **options):
    return [path.positions[-1] for path in resolve_cameras(specs, 14, SQUARE, **options)]


def test_presets_are_not_renormalized():
    views = ["truck-right:0.25", WALK, "truck-right:3", WALK.scaled(0.5)]
    np.testing.assert_allclose(
        get_final_positions(views), [(0.25, 0, 0), (0, 0, 1), (3, 0, 0), (0, 0, 0.5)]
    )


def test_scale_multiplies_every_view():
    np.testing.assert_allclose(
        get_final_positions(["truck-right", WALK], scale=0.5), [(0.5, 0, 0), (0, 0, 0.5)]
    )


def test_unnormalized_path_keeps_its_units():
    np.testing.assert_allclose(get_final_positions([WALK], normalize=False), [(0, 0, 8)])


def test_normalized_unit_normalizes_presets():
    unit = Unit(normalized=True)
    actual = get_final_positions(["dolly-in:0.5", "truck-right:0.25"], unit=unit)
    np.testing.assert_allclose(actual, [(0, 0, 1), (0.5, 0, 0)])
    np.testing.assert_allclose(
        get_final_positions(["dolly-in:2", WALK], unit=unit, scale=2), [(0, 0, 2), (0, 0, 1)]
    )
    np.testing.assert_allclose(
        get_final_positions(["dolly-in:0.5"], unit=unit, normalize=False), [(0, 0, 0.5)]
    )
    assert not np.any(get_final_positions(["pan-left", "static"], unit=unit))


@pytest.mark.parametrize(("normalize", "expected_distance"), [(True, 4), (False, 8)])
def test_unit_reach_scales_all_but_unnormalized_paths(normalize, expected_distance):
    actual = get_final_positions(["dolly-in:0.5", WALK], unit=Unit(reach=4.0), normalize=normalize)
    np.testing.assert_allclose(actual, [(0, 0, 2), (0, 0, expected_distance)])


def test_all_views_start_at_identity():
    for path in resolve_cameras([sample_path(0, 3), sample_path(1, 40)], 14, SQUARE):
        assert len(path) == 14
        np.testing.assert_allclose(path.camera_to_world[0], np.eye(4), atol=1e-12)


@pytest.mark.parametrize("size", [(64, 64), (36, 64), (64, 36)])
def test_preset_has_square_pixels_and_fov_on_longer_side(size):
    (path,) = resolve_cameras(["static"], 1, size)
    in_pixels = path.intrinsics[0].diagonal()[:2] * size[::-1]
    np.testing.assert_allclose(in_pixels, 32 / np.tan(np.radians(FIELD_OF_VIEW / 2)))


@pytest.mark.parametrize("name", ["walk.txt", "pan-left.json", "colmap"])
def test_file_and_object_resolve_equally(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cameras(sample_path(0), name)
    expected, *read = resolve_cameras([sample_path(0), name, Path(name)], 14, SQUARE)
    for path in read:
        assert_cameras_close(path, expected, 1e-3)


def test_preset_name_takes_precedence_over_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cameras(WALK, "truck-left")
    named, directory = resolve_cameras(["truck-left", "./truck-left"], 2, SQUARE)
    assert_cameras_close(named, preset("truck-left", 2))
    np.testing.assert_allclose(directory.positions[-1], (0, 0, 1), atol=1e-6)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("walk.txt", "camera file walk.txt does not exist"),
        ("orbit-left.json", "camera file orbit-left.json does not exist"),
        ("nowhere/sparse", "camera file nowhere/sparse does not exist"),
        (Path("static"), "camera file static does not exist"),
        ("dolli-in:0.5", "Did you mean dolly-in"),
        (np.eye(4), "not ndarray"),
    ],
)
def test_missing_file_and_mistyped_preset_get_distinct_errors(spec, message):
    with pytest.raises(CaviaError, match=message):
        resolve_cameras([spec], 14, SQUARE)
