"""Tests the steps of `cavia curate` on footage with known ground truth."""

import itertools
import json

import cv2
import numpy as np
import pytest

from cavia_jax.curation.videos import masks, motion, predictor, pure_rotation, scores, text
from cavia_jax.curation.videos.letterbox import find_content_region
from cavia_jax.curation.videos.repeats import drop_repeated_frames
from cavia_jax.curation.videos.windows import split_into_shots, split_into_windows
from cavia_jax.errors import CaviaError
from cavia_jax.evaluation.poses import compute_pose_errors
from cavia_jax.io.media import read_resampled_video
from tests.curation.videos import (
    CAPTIONS,
    add_caption,
    add_moving_ball,
    make_texture,
    render_rotation,
    save_video,
)
from tests.data.footage import render_room

TIMES = np.arange(8) / 30


def render_zoom(rate):
    warps = (cv2.getRotationMatrix2D((79.5, 79.5), 0, 1.2 + rate * n) for n in range(8))
    return [cv2.warpAffine(make_texture(side=160), warp, (160, 160)) for warp in warps]


@pytest.mark.parametrize(
    ("name", "make_frames"),
    [
        ("pan right", lambda: render_rotation((3, 0, 0), 8)[0]),
        ("pan left", lambda: render_rotation((-3, 1, 0), 8)[0]),
        ("tilt up", lambda: render_rotation((0, 3, 0), 8)[0]),
        ("tilt down", lambda: render_rotation((0, -3, 0), 8)[0]),
        ("zoom in", lambda: render_zoom(0.01)),
        ("zoom out", lambda: render_zoom(-0.01)),
        ("static", lambda: add_moving_ball(render_rotation((0, 0, 0), 8)[0])[0]),
        ("unknown", lambda: render_rotation((0, 0, 6), 8)[0]),
        ("unknown", lambda: np.zeros((8, 90, 160, 3), np.uint8)),
    ],
)
def test_camera_motion_is_classified(name, make_frames):
    [(actual, _)] = motion.classify_steps(make_frames(), TIMES)
    assert actual == name


def test_speed_is_independent_of_size_and_untextured_area():
    small, large = (render_rotation((3, 0, 0), 8, size)[0] for size in ((120, 160), (360, 480)))
    sky = [np.where(np.arange(120)[:, None, None] < 80, np.uint8(200), frame) for frame in small]
    speeds = [motion.classify_steps(frames, TIMES)[0][1] for frames in (small, large, sky)]
    assert speeds == pytest.approx([np.radians(3) * 0.9 * 160 / 120 / TIMES[-1]] * 3, rel=0.15)


def test_vote_follows_paper_rule():
    assert motion.vote_motion_class(["pan left", "zoom in", "pan left"]) == "pan left"
    assert motion.vote_motion_class(["pan left", "zoom in"]) == "mixed"
    assert (
        motion.vote_motion_class(["pan left"] * 9 + ["static"])
        == motion.vote_motion_class(["unknown"])
        == "static"
    )


def test_footage_is_split_at_cuts_and_gaps_but_not_in_a_fast_pan():
    fast, other = render_rotation((35, 0, 0), 12)[0], render_rotation(frames=9, seed=1)[0]
    repeated = [frame for frame in fast[:6] for _ in range(2)]
    times = np.arange(35) / 30 + (np.arange(35) >= 17)
    actual = split_into_shots(zip(times, [*fast, *other, *repeated, *other[:2]], strict=True))
    assert [len(list(shot)) for shot in actual] == [12, 5, 4, 12, 2]


def add_bars(frames, rows=(0, 0), columns=(0, 0), level=0):
    return np.pad(frames, ((0, 0), rows, columns, (0, 0)), constant_values=level)


def encode_and_read(tmp_path, frames, short_side=720, rate=30):
    """Returns the (seconds, frame) pairs that curation decodes from a lossy video of `frames`."""
    file = save_video(tmp_path / "a.mp4", frames, np.arange(len(frames)) / rate, crf=26)
    return list(read_resampled_video(file, short_side, 30))


def find_crop_box(timed_frames):
    rows, columns = find_content_region([frame for _, frame in timed_frames])
    return [columns.start, rows.start, columns.stop, rows.stop]


@pytest.mark.parametrize(
    ("rows", "columns", "level", "gain"),
    [
        ((21, 21), (0, 0), 0, 1),
        ((2, 2), (0, 0), 0, 1),
        ((10, 34), (0, 0), 0, 1),
        ((0, 0), (173, 173), 0, 1),
        ((14, 14), (30, 30), 16, 1),
        ((21, 21), (0, 0), 0, 0.12),
    ],
    ids=["letterbox", "thin", "off-centre", "pillarbox", "grey windowbox", "dark scene"],
)
def test_black_bars_are_found_exactly(tmp_path, rows, columns, level, gain):
    frames = add_bars(np.uint8(gain * np.array(render_rotation(frames=8)[0])), rows, columns, level)
    expected = [columns[0], rows[0], columns[0] + 160, rows[0] + 120]
    assert find_crop_box(encode_and_read(tmp_path, frames)) == expected


def test_bar_is_found_despite_logo_black_sky_and_resizing(tmp_path):
    frames = np.array(render_rotation(frames=8)[0])
    frames[:, np.arange(120)[:, None] < 10 + np.arange(160) / 4] = 0
    frames = add_bars(frames, (21, 21))
    frames[:, 146:158, 130:150] = 255
    # At half size, rows 10 and 70 are half black.
    assert find_crop_box(encode_and_read(tmp_path, frames, 80)) == [0, 11, 80, 70]


@pytest.mark.parametrize(
    "gain",
    [
        0,
        0.05,
        np.arange(120)[:, None] > 40,
        np.hypot(*np.ogrid[-60:60, -80:80]) < 50,
        np.clip(1.2 - np.hypot(*np.ogrid[-60:60, -80:80]) / 60, 0, 1),
    ],
    ids=["black", "dim", "night sky", "object on black", "vignette"],
)
def test_dark_scene_is_not_cropped(tmp_path, gain):
    frames = np.uint8(np.expand_dims(gain, -1) * render_rotation(frames=8)[0])
    assert find_crop_box(encode_and_read(tmp_path, frames)) == [0, 0, 160, 120]


def test_wide_bars_do_not_hide_cut():
    frames = [*render_rotation((2, 0, 0), 6)[0], *render_rotation((2, 0, 0), 5, seed=1)[0]]
    shots = split_into_shots(enumerate(add_bars(np.array(frames) // 2, columns=(200, 200))))
    assert [len(list(shot)) for shot in shots] == [6, 5]


@pytest.mark.parametrize(
    ("image_rate", "stream_rate"), [(30, 30), (15, 30), (6, 30), (24, 30), (25, 30), (24, 60)]
)
def test_each_image_of_converted_frame_rate_is_kept_once(tmp_path, image_rate, stream_rate):
    images = np.int16(render_rotation(frames=image_rate)[0])
    frames = np.uint8(images[np.arange(stream_rate) * image_rate // stream_rate])
    actual = drop_repeated_frames(encode_and_read(tmp_path, frames, rate=stream_rate))
    indices = [np.abs(images - frame).mean((1, 2, 3)).argmin() for _, frame in actual]
    assert indices == list(range(image_rate))


@pytest.mark.parametrize(
    "indices", [[0] * 3, [0] * 20, [0, 1, 2, *[3] * 8, 4, 5], [*[0] * 8, 1, 2, *[3] * 8]]
)
def test_still_shot_keeps_its_frames(tmp_path, indices):
    frames = np.array(render_rotation((4, 0, 0), 6)[0])[indices]
    assert len(list(drop_repeated_frames(encode_and_read(tmp_path, frames)))) == len(indices)


@pytest.mark.parametrize(
    ("length", "min_frame_count", "expected"),
    [
        (2, 4, [[0, 1]]),
        (6, 4, [[0, 1, 2, 3]]),
        (7, 4, [[0, 2, 4, 6]]),
        (19, 4, [[0, 2, 4, 6], [8, 9, 10, 11], [12, 14, 16, 18]]),
        (11, 3, [[0, 2, 4, 6], [8, 9, 10]]),
    ],
)
def test_windows_use_largest_fitting_stride(length, min_frame_count, expected):
    shot = ((index, None) for index in range(length))
    assert [
        w.times for w in split_into_windows(shot, 4, min_frame_count, itertools.cycle([2, 1]))
    ] == expected


@pytest.mark.parametrize("caption", [None, *CAPTIONS.values(), "Да"])
def test_text_is_found_in_any_script(caption):
    pytest.importorskip("rapidocr")
    frames = add_moving_ball(render_rotation(frames=2, size=(360, 400))[0])[0]
    area = text.measure_text_area(add_caption(frames, caption) if caption else frames, [0, 0.5])
    assert text.MAX_AREA < area < 0.1 if caption else area == 0


def test_motion_mask_covers_only_moving_ball():
    frames, ball = add_moving_ball([np.asarray(image) for image in render_room(24).images[:8]])
    actual = np.array(masks.compute_motion_masks(frames))
    assert actual[ball].mean() > 0.8
    assert actual[~ball].mean() < 0.1


@pytest.mark.parametrize("focal", [0.7, 2.0])
def test_pure_rotation_recovers_focal_length_and_rotations(focal):
    frames, poses = render_rotation((25 / focal, 5, 2), size=(240, 320), focal=focal)
    frames = add_moving_ball(frames)[0]
    cameras, _ = pure_rotation.estimate_rotating_cameras(frames, np.zeros((32, 240, 320), bool))
    assert cameras.intrinsics[0, 0, 0] == pytest.approx(focal, rel=0.06)
    assert np.median(compute_pose_errors(cameras.camera_to_world, poses)[0]) < 0.5
    assert not cameras.positions.any()


def test_translating_camera_is_not_pure_rotation():
    assert (
        pure_rotation.estimate_rotating_cameras(
            [np.asarray(image) for image in render_room(16).images], None
        )
        is None
    )
    lateral_frames = [
        np.ascontiguousarray(make_texture()[:240, 3 * n : 3 * n + 320]) for n in range(32)
    ]
    assert pure_rotation.estimate_rotating_cameras(lateral_frames, None) is None


@pytest.mark.parametrize(
    ("table", "encoding"),
    [
        ('video,caption,aesthetic score\na.mp4,"Two\nlines; long",5.5\nb.mp4,,\n', "utf-8"),
        ("OpenVid\r\n\r\nVideo;Caption;Aesthetic_Score\r\nclips\\a.MP4;x, y;5,5\r\n", "utf-8-sig"),
        ("aes\tpath\n5.5\t/clips/a.mp4\nnan\tc.mp4\n", "utf-16"),
    ],
)
def test_openvid_scores_are_read_from_csv_variants(tmp_path, table, encoding):
    (tmp_path / "t.csv").write_bytes(table.encode(encoding))
    actual = scores.read_scores([tmp_path / "t.csv"], ["a", "b"])
    assert (scores.get_score_at(actual["a"], 9), actual["b"]) == (5.5, ())


def test_duplicate_video_names_are_matched_by_directory(tmp_path):
    def read_table_scores(rows, *names):
        (tmp_path / "t.csv").write_text("video,aes\n" + "\n".join(rows))
        actual = scores.read_scores([tmp_path / "t.csv"], names)
        return [scores.get_score_at(actual[name], 0) for name in names]

    rows = ["day1/clip.mp4,2", r"C:\trip\day2\clip.MP4,6"]
    assert read_table_scores(rows, "/x/day2/clip", "/x/day1/clip", "/x/day3/clip") == [6, 2, None]
    assert read_table_scores(rows, "/x/day2/clip") == [6]
    with pytest.raises(CaviaError, match="different scores"):
        read_table_scores(rows, "/x/day3/clip")
    with pytest.raises(CaviaError, match="line 2 could mean"):
        read_table_scores(["clip.mp4,2"], "/x/day1/clip", "/x/day2/clip")


def test_internvid_scores_apply_to_clips_or_time_ranges(tmp_path):
    keys = ("YoutubeID", "Start_timestamp", "End_timestamp", "Aesthetic_Score")
    rows = [(name, "00:01:02.500", "00:01:09.000", 3.5) for name in ("x-1", "y_2", "z")]
    lines = (json.dumps(dict(zip(keys, row, strict=True))) for row in rows)
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    names = ["x-1", "y_2_00:01:02.500_00:01:09.000", "z_00-01-02.500_00-01-09.000", "x1"]
    actual = scores.read_scores([tmp_path / "t.jsonl"], names)
    assert [scores.get_score_at(actual[name], 1) for name in names] == [None, 3.5, 3.5, None]
    assert [scores.get_score_at(actual[name], 63) for name in names] == [3.5, 3.5, 3.5, None]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("video,caption\na.mp4,x\n", "needs the columns"),
        ("video,aesthetic score\na.mp4,high\n", "line 2: 'high' is not a number"),
        ("video,aesthetic score\nb.mp4,5\n", "scores none"),
        ("video,aesthetic score\na.mp4,5\na.mp4,3\n", "different scores"),
        ('{"video": "a", "aes": 5}\n{"video"', "line 2 is not a whole JSON"),
    ],
)
def test_invalid_metadata_error_names_cause(tmp_path, table, message):
    (tmp_path / "t").write_text(table)
    with pytest.raises(CaviaError, match=message):
        scores.read_scores([tmp_path / "t"], ["a"])


def test_hub_predictor_matches_reference_score(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 8, "patch_size": 8}
    config = transformers.CLIPVisionConfig(
        **sizes, image_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.CLIPVisionModelWithProjection(config).eval()
    model.save_pretrained(tmp_path / "headless")
    layers = torch.nn.Linear(8, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
    model.layers = torch.nn.Sequential(*layers).eval()
    model.save_pretrained(tmp_path / "whole")

    frame = make_texture(side=48)[:16]
    pixels = (frame[:, 16:32] / 255 - (0.48145, 0.45783, 0.40821)) / (0.26863, 0.26130, 0.27578)
    embedding = model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).image_embeds
    expected = model.layers(embedding / embedding.norm()).item()
    directory = predictor.fetch_predictor(str(tmp_path / "whole"))
    assert predictor.predict_score(frame, directory) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(CaviaError, match="gives no score"):
        predictor.fetch_predictor(str(tmp_path / "headless"))
