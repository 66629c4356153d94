import shlex

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cavia_jax import CaviaError
from cavia_jax.cameras.moves import PIVOT_DEPTH
from cavia_jax.cameras.presets import PRESETS, chain, combine, keyframed, move, preset
from tests.cameras.geometry import assert_cameras_close, project_point

PIVOT = (0, 0, PIVOT_DEPTH)
FAR = (0, 0, 1e6)
RIGHT, FAR_RIGHT = (0.5, 0, PIVOT_DEPTH), (2e5, 0, 1e6)

# The direction in which two points move in the image, as signs along x (right) and y (down).
SHIFTS = {
    "static": {PIVOT: (0, 0), FAR_RIGHT: (0, 0)},
    "pan-right": {PIVOT: (-1, 0), FAR: (-1, 0)},
    "tilt-up": {PIVOT: (0, 1), FAR: (0, 1)},
    "roll-right": {PIVOT: (0, 0), (0.005, 0, 1): (0, -1)},
    "truck-right": {PIVOT: (-1, 0), FAR: (0, 0)},
    "pedestal-up": {PIVOT: (0, 1), FAR: (0, 0)},
    "dolly-in": {RIGHT: (1, 0), FAR_RIGHT: (0, 0)},
    "zoom-in": {RIGHT: (1, 0), FAR_RIGHT: (1, 0)},
    "dolly-zoom-in": {RIGHT: (0, 0), FAR_RIGHT: (-1, 0)},
    "orbit-right": {PIVOT: (0, 0), FAR: (1, 0)},
    "arc-up": {PIVOT: (0, 0), FAR: (0, -1)},
    "spiral-right": {PIVOT: (0, 0), FAR: (1, 0)},
}


def get_rotation_degrees(cameras):
    return np.degrees(Rotation.from_matrix(cameras.camera_to_world[:, :3, :3]).magnitude())


@pytest.mark.parametrize("name", [name for name in PRESETS if "eight" not in name])
def test_image_motion_matches_preset_name(name):
    family = name.rpartition("-")[0]
    (listed,) = [key for key in SHIFTS if key.rpartition("-")[0] == family]
    for point, signs in SHIFTS[listed].items():
        first, last = project_point(preset(name, 2), point)
        expected = np.array(signs) * (1 if name == listed else -1)
        np.testing.assert_array_equal(np.sign((last - first).round(3)), expected)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_starts_at_identity(name):
    assert len(preset(name, 14)) == 14
    assert_cameras_close(preset(name, 14)[0], preset("static", 1))
    assert_cameras_close(preset(name, 1), preset("static", 1))


def test_figure_eight_visits_four_quadrants_and_crosses_start():
    path = preset("figure-eight-right", 9)
    quadrants = np.sign(path.positions[1::2, :2]) * (1, -1)
    assert quadrants.tolist() == [[1, 1], [1, -1], [-1, 1], [-1, -1]]
    np.testing.assert_allclose(path.positions[::4], 0, atol=1e-12)
    mirrored = preset("figure-eight-left", 9).positions * (-1, 1, 1)
    np.testing.assert_allclose(mirrored, path.positions, atol=1e-12)


def test_spiral_widens_over_one_revolution():
    x, y, z = preset("spiral", 50).positions[1:].T
    assert np.ptp(np.unwrap(np.arctan2(y, x))) == pytest.approx(2 * np.pi, rel=0.03)
    assert np.all(np.diff(np.hypot(x, y)) > 0)
    assert np.all(np.diff(z) > 0)


def test_amounts_use_degrees_units_and_factors():
    for name in ("pan-left", "tilt-down", "roll-left", "orbit-left", "arc-up"):
        np.testing.assert_allclose(get_rotation_degrees(preset(f"{name}:50", 3)), (0, 25, 50))
    for name in ("truck-left", "pedestal-up", "dolly-out", "dolly-zoom-in"):
        distances = np.linalg.norm(preset(f"{name}:0.5", 3).positions, axis=1)
        np.testing.assert_allclose(distances, (0, 0.25, 0.5))
    focal = preset("zoom-out:4", 3).intrinsics[:, 0, 0]
    np.testing.assert_allclose(focal / focal[0], (1, 0.5, 0.25))


@pytest.mark.parametrize(
    ("text", "equivalent"),
    [
        ("pan:-20", "pan-left"),
        ("pan:+2e+1", "pan-right"),
        ("zoom:0.5", "zoom-out:2"),
        (" orbit-left : 30 + dolly-in:1 , static ", "orbit-left:30+dolly-in:1,static"),
        ("dolly-in:1+orbit-left:9", "orbit-left:9+dolly-in:1"),
        ("orbit-left+dolly-in", "orbit-left:16+dolly-in:0.8"),
        ("orbit-left:10,orbit-left:10", "orbit-left:20"),
        ("zoom-in:2,zoom-in:2", "zoom-in:4"),
        ("dolly-zoom-in:0.5,dolly-zoom-in:0.5", "dolly-zoom-in:1"),
        ("orbit-left@1", "orbit-left"),
    ],
)
def test_equivalent_texts_give_same_path(text, equivalent):
    assert_cameras_close(preset(text, 14), preset(equivalent, 14))


def test_chained_move_starts_at_previous_pose():
    path = preset("pan-right:90,dolly-in:2,static", 7)
    np.testing.assert_allclose(get_rotation_degrees(path), (0, 45, 90, 90, 90, 90, 90))
    np.testing.assert_allclose(path.positions[:, 0], (0, 0, 0, 1, 2, 2, 2), atol=1e-12)


@pytest.mark.parametrize("text", ["dolly-in:1,orbit-left:70", "orbit-left:70,dolly-in:1"])
def test_dolly_and_orbit_keep_pivot_centered(text):
    path = preset(text, 9)
    np.testing.assert_allclose(project_point(path, PIVOT), 0.5)
    assert_cameras_close(path[-1], preset("orbit-left:70+dolly-in:1", 2)[-1])


def test_keyframes_interpolate_smoothly_and_hold_last():
    keys = {0.25: "orbit-left:30", 0.5: "arc-up:10+zoom-in:2", 0.75: "truck-right"}
    path = preset(keyframed(keys), 401)
    for time, text in keys.items():
        assert_cameras_close(path[int(400 * time)], preset(text, 2)[-1])
    assert_cameras_close(path[-1], path[300])
    velocity = np.diff(path.positions, axis=0)
    assert np.abs(np.diff(velocity, axis=0)).max() < 0.1 * np.abs(velocity).max()


def test_keyframed_orbits_stay_circular():
    path = preset("orbit-left:90@0.5,orbit-right:90@1", 30)
    np.testing.assert_allclose(np.linalg.norm(path.positions - PIVOT, axis=1), PIVOT_DEPTH)


def test_preset_builders_write_shell_safe_text():
    text = chain(combine(move("orbit-left", 30), move("dolly-in", 0.5)), "pan-right")
    assert text == "orbit-left:30+dolly-in:0.5,pan-right"
    for preset_text in (text, keyframed({1: "static", 0.5: move("pan", np.float64(-3))})):
        assert shlex.quote(preset_text) == preset_text
        assert len(preset(preset_text, 5)) == 5
    with pytest.raises(CaviaError, match="single moves first"):
        combine(text, "zoom-in")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("orbit-lfet", "no preset 'orbit-lfet'. Did you mean orbit-left?"),
        ("pan-left,ORBIT_RIGHT", "Did you mean orbit-right?"),
        ("pan-left+", "no preset ''"),
        ("", "no preset ''"),
        ("pan:far", "amount of pan is a number"),
        ("pan:", "amount of pan is a number"),
        ("pan:nan", "amount of pan is a number"),
        ("truck:1e30", "from -1000 to 1000"),
        ("zoom-in:0", "from 0.001 to 1000"),
        ("static:3", "takes no amount"),
        ("dolly-zoom-in:3", "short of the pivot"),
        ("dolly-in:2.5,dolly-zoom-in", "short of the pivot"),
        ("pan@0.5,tilt", "every keyframe needs a time"),
        ("pan@0.5,tilt@0.5", "every keyframe needs a time"),
        ("pan@0", "every keyframe needs a time"),
        ("pan@7", "every keyframe needs a time"),
        (",".join(["pan"] * 65), "at most 64 moves"),
    ],
)
def test_invalid_preset_raises_one_line_error(text, message):
    with pytest.raises(CaviaError) as caught:
        preset(text, 14)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)
