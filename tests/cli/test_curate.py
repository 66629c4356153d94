"""`cavia curate`, from video files to a store."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from cavia_jax.cameras.files import colmap
from cavia_jax.cameras.files.posed_images import to_homogeneous
from cavia_jax.cameras.moves import CONTROLS, controls_to_camera
from cavia_jax.cameras.path import get_center_crop_matrix
from cavia_jax.cli import main
from cavia_jax.data.store import Store
from cavia_jax.evaluation.poses import compute_pose_errors
from cavia_jax.io.media import fit_image, read_resampled_video
from tests.conftest import ROOT
from tests.curation.shapes import Box, needs_blender, read_report, write_glb
from tests.curation.videos import (
    CAPTIONS,
    add_caption,
    add_moving_ball,
    render_rotation,
    save_video,
)
from tests.data.footage import render_room

pytest.importorskip("pycolmap")
pytest.importorskip("rapidocr")

VIDEO_CASES = ROOT / "tests/cases/video"


def run_curate(*arguments):
    main(["curate", "--workers", "1", "--test-fraction", "0", *map(str, arguments)])


def compute_median_errors(directory, true_poses, rate=30):
    """Returns each clip's median rotation and translation-direction errors, in degrees."""
    records = {record.name: record for record in Store.open(directory).records("train")}
    errors = []
    for name, row in read_report(directory).items():
        for candidate in row["measurements"]:
            print(name, candidate)
            frames = round(candidate["seconds"][0] * rate) + candidate["stride"] * np.arange(
                candidate["frames"]
            )
            poses = records[candidate["clip"]].cameras.camera_to_world
            errors.append(np.median(compute_pose_errors(poses, true_poses[name][frames]), axis=1))
            print(f"{name}: rotation {errors[-1][0]:.2f}°, direction {errors[-1][1]:.1f}°")
    return np.array(errors)


def test_each_video_is_kept_or_dropped_for_expected_reason(tmp_path, capsys):
    videos, output_directory = tmp_path / "videos", tmp_path / "set"
    portrait, poses = render_rotation((4, 12, 0), size=(200, 120), focal=1.4)
    static_frames = render_rotation((0, 0, 0), seed=1)[0]
    sideways = [np.rot90(frame) for frame in portrait]
    save_video(videos / "phone.MOV", sideways, codec="libx265", rotation=-90)
    save_video(
        videos / "edited.mp4", [*add_moving_ball(static_frames)[0], *render_rotation(frames=9)[0]]
    )
    save_video(videos / "captioned.mkv", add_caption(render_rotation()[0], CAPTIONS["cyrillic"]))
    for name in ("dull.mp4", "broken.mp4", "notes.txt"):
        (videos / name).write_text("not a video")
    (tmp_path / "scores.csv").write_text("video,aesthetic score\ndull.mp4,3.9\nphone.mov,4\n")

    run_curate(
        videos, "--metadata", tmp_path / "scores.csv", "--size", 64, "--out", output_directory
    )
    rows = read_report(output_directory)
    assert {name: row["reasons"] for name, row in rows.items()} == {
        "broken": ["error"],
        "captioned": ["text"],
        "dull": ["aesthetic"],
        "edited": ["static_camera", "too_short"],
        "phone": [],
    }
    [candidate], [record] = (
        rows["phone"]["measurements"],
        Store.open(output_directory).records("train"),
    )
    assert (candidate["camera_motion"], candidate["aesthetic"], candidate["poses"]) == (
        "tilt up",
        4,
        "tripod",
    )
    assert (record.kind, record.length) == ("monocular", 32)
    assert np.median(compute_pose_errors(record.cameras.camera_to_world, poses)[0]) < 1
    np.testing.assert_allclose(record.cameras.intrinsics[0].diagonal(), [1.4, 1.4, 1], rtol=0.1)
    last = fit_image(Image.fromarray(portrait[-1]), (64, 64))
    assert np.abs(record.image(31) - last.astype(int)).mean() < 6
    assert "static_camera" in capsys.readouterr().out


def test_static_scene_gives_static_clip_with_accurate_poses(tmp_path):
    footage = render_room(27, 192, 144)
    video = save_video(tmp_path / "walk.mp4", [np.asarray(image) for image in footage.images])
    run_curate(
        video,
        "--static",
        "--skip",
        "text",
        "--size",
        32,
        "--out",
        output_directory := tmp_path / "set",
    )
    [(rotation, direction)] = compute_median_errors(output_directory, {"walk": footage.poses})
    assert rotation < 1
    assert direction < 5
    assert Store.open(output_directory).index["train"][0][1:4] == ("static", 1, 27)
    assert read_report(output_directory)["walk"]["not_run"] == {
        "text": "it is switched off",
        "aesthetic": "neither --metadata nor --predictor was given",
    }


def test_copy_of_video_cannot_reach_other_split(tmp_path):
    video = save_video(tmp_path / "in/IMG_1234.mp4", render_rotation()[0])
    shutil.copy(video, tmp_path / "in/IMG_1234 (1).mp4")
    options = ["--skip", "text", "--size", 32, "--test-fraction", 0.01]
    run_curate(tmp_path / "in", *options, "--out", tmp_path / "set")
    index = Store.open(tmp_path / "set").index
    assert ([clip.name for clip in index["train"]], index["test"]) == ([str(video)], [])
    assert read_report(tmp_path / "set")["IMG_1234 (1)"]["reasons"] == ["duplicate"]


def test_bars_are_cropped_before_poses_and_repeats_are_dropped(tmp_path):
    frames, poses = render_rotation(focal=0.9)
    videos = tmp_path / "videos"
    save_video(videos / "boxed.mp4", np.pad(frames, ((0, 0), (10, 30), (40, 40), (0, 0))))
    shutil.copy(VIDEO_CASES / "doubled.mp4", videos)
    run_curate(videos, "--skip", "text", "--size", 64, "--out", tmp_path / "set")
    rows = read_report(tmp_path / "set")
    assert rows["doubled"]["reasons"] == ["too_short"]
    assert rows["doubled"]["measurements"][0]["frames"] == 30
    assert rows["boxed"]["measurements"][0]["crop"] == [40, 10, 200, 130]
    [record] = Store.open(tmp_path / "set").records("train")
    expected_intrinsics = [[1.2, 0, 0.5], [0, 1.2, 0.5], [0, 0, 1]]  # of the central 120 × 120
    np.testing.assert_allclose(record.cameras.intrinsics[0], expected_intrinsics, rtol=0.1)
    assert np.median(compute_pose_errors(record.cameras.camera_to_world, poses)[0]) < 1
    expected = fit_image(Image.fromarray(frames[0]), (64, 64))
    assert np.abs(record.image(0) - expected.astype(int)).mean() < 6


@pytest.mark.slow
def test_letterboxed_and_interlaced_cases_give_frames_of_control(tmp_path):
    run_curate(VIDEO_CASES, "--skip", "text", "--out", tmp_path / "set")
    rows = read_report(tmp_path / "set")
    records = {record.name: record for record in Store.open(tmp_path / "set").records("train")}
    assert len(records) == 3
    clean, letterbox, interlaced = (
        records[rows[name]["measurements"][0]["clip"]]
        for name in ("clean", "letterbox", "interlaced")
    )
    for clip in (letterbox, interlaced):
        assert np.abs(clip.image(9) - clean.image(9).astype(int)).mean() < 4.5
    truth = json.loads((VIDEO_CASES / "truth.json").read_text())
    for cameras in (clean.cameras, letterbox.cameras):
        assert 288 * cameras.intrinsics[0, 1, 1] == pytest.approx(truth["focal_pixels"], rel=0.05)
        expected_poses = np.array(truth["camera_to_world"][:32])
        assert np.median(compute_pose_errors(cameras.camera_to_world, expected_poses)[0]) < 1


def test_particle_sfm_workspace_uses_paper_point_limits(tmp_path):
    footage, names = render_room(6, 160, 120), [f"{index:05d}.png" for index in range(6)]
    cases = {"good": (6, 1000), "few": (6, 999), "many": (6, 40_001), "part": (5, 5000)}
    for name, (registered, points) in cases.items():
        (model := tmp_path / "in" / name / "sfm/model").mkdir(parents=True)
        colmap.write_model(footage.cameras[:registered], names[:registered], (120, 160), model)
        (model / "points3D.txt").write_text("# points\n" + "1 0 0 0 0 0 0 0\n" * points)
        (images := tmp_path / "in" / name / "images").mkdir()
        for image, file in zip(footage.images, names, strict=True):
            image.save(images / file)
    arguments = [
        tmp_path / "in",
        "--skip",
        "text,static_camera",
        "--out",
        output_directory := tmp_path / "set",
    ]
    with pytest.raises(SystemExit, match=r"too_small dropped 4 of 4.*lower --size"):
        run_curate(*arguments)
    run_curate(*arguments, "--size", 120)
    assert {name: row["reasons"] for name, row in read_report(output_directory).items()} == {
        "good": [],
        "few": ["point_count"],
        "many": ["point_count"],
        "part": ["unregistered"],
    }
    [record] = Store.open(output_directory).records("train")
    np.testing.assert_allclose(record.cameras.camera_to_world, footage.poses, atol=1e-9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mp4"], "does not exist"),
        (["a.mp4", "--points", "9", "5"], "must be .minimum, maximum., in that order"),
        (["a.mp4", "--metadata", "absent.csv"], "Cannot read absent.csv"),
        (["a.mp4", "--skip", "poses"], "2"),
        (["a.mp4", "--size", "4096"], "2048"),
    ],
)
def test_invalid_input_is_rejected_before_any_output(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").touch()
    with pytest.raises(SystemExit, match=message):
        run_curate(*arguments, "--out", "set")
    assert not (tmp_path / "set").exists()


@pytest.mark.slow
def test_real_videos_are_kept_unless_static_or_captioned(samples, tmp_path):
    good = ("bear", "bmx-trees", "paragliding")
    for name in good:
        frames = [
            frame for _, frame in read_resampled_video(samples / f"video/{name}.mp4", 720, 30)
        ]
        for script, caption in CAPTIONS.items():
            save_video(tmp_path / f"in/{name}-{script}.mp4", add_caption(frames[:63], caption))
    run_curate(samples / "video", tmp_path / "in", "--size", 240, "--out", tmp_path / "set")
    rows = read_report(tmp_path / "set")
    for name in (*good, "cat", "text_subtitles"):
        print(name, *rows[name]["measurements"], sep="\n  ")
    assert all(rows[name]["kept"] for name in good)
    assert rows["static_camera_bottles"]["reasons"] == ["static_camera"]
    assert set(rows["text_subtitles"]["reasons"]) == {"text", "too_short"}
    for name in good:
        assert [rows[f"{name}-{script}"]["reasons"] for script in CAPTIONS] == [["text"]] * 3


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--static"]], ids=["monocular", "static"])
def test_real_video_poses_match_published_cameras(samples, tmp_path, options):
    [video] = (samples / "re10k_full_clip").glob("*.mp4")
    to_camera = json.loads(video.with_suffix(".camera_info.json").read_text())["w2c"]
    expected_poses = np.linalg.inv(to_homogeneous(np.array(to_camera)[:, :3]))
    run_curate(video, "--skip", "text", "--out", tmp_path, *options)
    assert compute_median_errors(tmp_path, {video.stem: expected_poses}, 29.97)[:, 0].max() < 1


@pytest.mark.slow
def test_dynamic_synthetic_scenes_get_accurate_poses(tmp_path):
    from cavia_jax.data import synthetic

    moves = {
        "orbit": {"orbit": 25, "arc": 5},
        "truck": {"truck": 1, "pan": -8},
        "dolly": {"dolly": 0.8, "pan": 10},
        "pan": {"pan": 20},
    }
    size, true_poses = (360, 480), {}
    for index, (name, move) in enumerate(moves.items()):
        controls = np.linspace(0, 1, 32)[:, None] * [move.get(key, 0) for key in CONTROLS]
        true_poses[name], intrinsics = controls_to_camera(controls)
        scene = synthetic.get_scene(index)
        frames = synthetic.render_scene(
            scene, true_poses[name], get_center_crop_matrix(1, size) @ intrinsics, size
        )
        save_video(tmp_path / f"in/{name}.mp4", np.asarray(frames))
    run_curate(tmp_path / "in", "--skip", "text", "--out", tmp_path / "set")
    errors = compute_median_errors(tmp_path / "set", true_poses)
    assert errors[:, 0].max() < 1
    assert np.nanmax(errors[:, 1]) < 5
    assert read_report(tmp_path / "set")["pan"]["measurements"][0]["poses"] == "tripod"


@needs_blender
@pytest.mark.slow
def test_dynamic_recipe_trains_on_curated_and_rendered_stores(tmp_path):
    data = tmp_path / "data"
    asset = write_glb(tmp_path / "box.glb", Box(moves=[{0: (0, 0, 0), 0.4: (0.5, 0, 0)}]))
    small = ["--size", "32", "--samples", "2", "--orbit-frames", "8", "--frames", "4"]
    for name, kind in (("objaverse", "static"), ("objaverse-dynamic", "dynamic")):
        main(["render", str(asset), "--kind", kind, "--out", str(data / name), *small])
    video = save_video(tmp_path / "ball.mp4", add_moving_ball(render_rotation()[0])[0])
    run_curate(video, "--size", 32, "--out", data / "monocular")
    for name in ("re10k", "dl3dv", "mvimgnet", "co3d", "wildrgbd"):
        shutil.copytree(data / "objaverse", data / name)

    (tmp_path / "small.py").write_text(
        "from cavia_jax.configs import dynamic, smoke\n"
        "def get_config():\n"
        "    config, recipe = smoke.get_config(), dynamic.get_config()\n"
        "    config.sources, config.strides = recipe.sources, recipe.strides\n"
        "    return config\n"
    )
    options = [f"--workdir={tmp_path / 'run'}", f"--config.data_dir={data}", "--config.steps=60"]
    main(["train", f"--config={tmp_path / 'small.py'}", *options, "--config.log_every=1"])
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    losses = [row["loss"] for row in rows if "loss" in row]
    print(losses)
    assert len(losses) == 60
    assert np.mean(losses[-15:]) < 0.8 * np.mean(losses[:15])
