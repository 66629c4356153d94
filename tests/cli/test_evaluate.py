import json
import shutil

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from cavia_jax import Cameras, Result
from cavia_jax.cameras import sfm
from cavia_jax.cameras.presets import preset
from cavia_jax.cli import main
from cavia_jax.evaluation import geometry, networks, run
from cavia_jax.evaluation.videos import read_videos
from cavia_jax.io import media
from tests.evaluation.scenes import render_preset


@pytest.fixture(autouse=True)
def empty_torch_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


def run_evaluate(report_path, *arguments):
    main(["evaluate", "--out", str(report_path), *map(str, arguments)])
    return json.loads(report_path.read_text())


def write_uniform_result(directory, shade=0, views=1, frames=4):
    """Writes a result of uniform grey `shade`, which is fast to score."""
    pixels = np.full((views, frames, 24, 24, 3), shade, np.uint8)
    return Result(
        pixels, [preset(move, frames) for move in ("truck-left", "dolly-in")[:views]]
    ).save(directory)


def test_blank_video_counts_as_failure_and_halves_score(tmp_path, capsys):
    frames, cameras = render_preset("orbit-left")
    Result(frames[None], [cameras]).save(tmp_path / "set/true")
    Result(0 * frames[None], [cameras]).save(tmp_path / "set/blank")
    report = run_evaluate(tmp_path / "report.json", tmp_path / "set", "--workers", 2)

    assert (report["samples"], report["colmap_error"]) == (2, 50)
    for name in ("rotation_auc", "translation_auc"):
        assert 40 < report[name]["5"] < report[name]["10"] < report[name]["20"] < 50
    assert report["intervals"]["colmap_error"] == [0, 100]
    assert [row["failed_views"] for row in report["results"]] == [[0], []]
    assert report["fid"] is None
    assert "--reference" in report["missing"]["fid"]
    assert "two views" in report["missing"]["cross_view.precision"]
    table = (tmp_path / "report.table.md").read_text()
    assert table in capsys.readouterr().out
    assert f"| {report['rotation_auc']['5']:.1f} / {report['rotation_auc']['10']:.1f} / " in table
    assert np.ptp(media.read_image(tmp_path / "report.curves.png")) == 255


def test_resumed_run_measures_only_new_results(tmp_path, monkeypatch):
    report_path, calls, original = tmp_path / "report.json", [], geometry.measure_camera_errors
    results = [write_uniform_result(tmp_path / f"{shade}", shade) for shade in range(4)]

    def interrupt_once(frames, *rest):
        calls.append(frames.max())
        if calls == [0, 1]:
            raise KeyboardInterrupt
        return original(frames, *rest)

    monkeypatch.setattr(geometry, "measure_camera_errors", interrupt_once)
    with pytest.raises(SystemExit):
        run_evaluate(report_path, *results[:2], "--workers", 1)
    assert not report_path.exists()
    assert run_evaluate(report_path, *results[:2], "--workers", 1) == run_evaluate(
        report_path, *results[:2]
    )
    assert run_evaluate(report_path, *results, "--workers", 1)["samples"] == 4
    assert calls == [0, 1, 1, 2, 3]


def test_report_of_other_results_is_not_overwritten(tmp_path):
    report_path, first, second = (
        tmp_path / "report.json",
        write_uniform_result(tmp_path / "a"),
        write_uniform_result(tmp_path / "b", 9),
    )
    report = run_evaluate(report_path, first)
    for arguments in ([second], [first, "--free-focal"]):
        with pytest.raises(SystemExit, match="other results or with other settings"):
            run_evaluate(report_path, *arguments)
    assert json.loads(report_path.read_text()) == report
    for name in ("mine.json", "other.table.md"):
        (tmp_path / name).write_text("{}")
        with pytest.raises(SystemExit, match="already exists"):
            run_evaluate(tmp_path / f"{name.split('.')[0]}.json", first)
        assert (tmp_path / name).read_text() == "{}"


def test_reference_scores_match_hand_computed_values(tmp_path, monkeypatch):
    def shade(video):
        return video.mean((1, 2, 3))[:, None]

    monkeypatch.setattr(
        networks, "load_inception", lambda *_: networks.FeatureNetwork("shades", shade)
    )
    for name, value in (("a", 10), ("b", 50)):
        write_uniform_result(tmp_path / "made" / name, value, views=2)
        write_uniform_result(tmp_path / "real" / name, value + 51, views=2)
    report = run_evaluate(tmp_path / "r.json", tmp_path / "made", "--reference", tmp_path / "real")
    assert report["psnr"] == pytest.approx(20 * np.log10(5))
    assert report["fid"] == pytest.approx(51**2)
    assert report["networks"] == {"fid": "shades"}
    assert report["fvd"] is None
    assert "add --download" in report["missing"]["fvd"]
    assert report["cross_view"]["rotation_auc"]["20"] == report["cross_view"]["precision"] == 0
    assert (report["videos"], report["counts"]["psnr"]) == (4, 2)


def test_report_includes_baselines_and_detail_detects_blur(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "require_colmap", lambda: sfm.require_extra("colmap", "not_there"))
    for scene in range(2):
        frames, cameras = render_preset("pan-left", scene)
        blurred = gaussian_filter(frames, 1.5, axes=(1, 2))
        Result(frames[None, ::5], [cameras[::5]]).save(tmp_path / f"real/{scene}")
        Result(blurred[None, ::5], [cameras[::5]]).save(tmp_path / f"made/{scene}")
    report = run_evaluate(tmp_path / "r.json", tmp_path / "made", "--reference", tmp_path / "real")
    generated, repeated, warped, real = report["rows"]
    assert repeated["psnr"] + 5 < warped["psnr"] < real["psnr"] - 20
    assert generated["detail"] < 0.7 < repeated["detail"]
    assert real["detail"] == 1
    gain = generated["psnr_gains"]["first_frame"]["value"]
    assert gain == pytest.approx(generated["psnr"] - repeated["psnr"])
    assert f"beats the first frame repeated ({gain:+.2f} dB" in capsys.readouterr().out


@pytest.mark.slow
def test_custom_network_is_not_reported_as_fid(tmp_path):
    for scene in range(2):
        frames, cameras = render_preset("pan-left", scene)
        Result(frames[None], [cameras]).save(tmp_path / f"real/{scene}")
        Result(frames[None] // 64 * 64, [cameras]).save(tmp_path / f"made/{scene}")
    arguments = ["--reference", tmp_path / "real", "--features", "facebook/dinov2-small"]
    same, other = (
        run_evaluate(tmp_path / f"{n}.json", tmp_path / n, *arguments) for n in ("real", "made")
    )
    assert same["feature_distance"] < 1e-3 < 100 < other["feature_distance"]
    assert other["networks"] == {"feature_distance": "facebook/dinov2-small"}
    assert other["fid"] is other["fvd"] is None


def test_missing_colmap_reports_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "require_colmap", lambda: sfm.require_extra("colmap", "not_there"))
    report = run_evaluate(tmp_path / "r.json", write_uniform_result(tmp_path / "a", views=2))
    assert report["colmap_error"] is report["rotation_auc"]["5"] is None
    assert 'pip install ".[colmap]"' in report["missing"]["colmap_error"]
    assert report["cross_view"]["precision"] == 0


def test_distant_photos_register_only_with_intermediate_frames(tmp_path, capsys):
    frames = np.concatenate(
        [render_preset("orbit-left")[0][:0:-2], render_preset("orbit-right")[0][1::2]]
    )
    Result(frames[None], (), keyframes=(0, 5)).save(tmp_path / "between")
    photos = run_evaluate(tmp_path / "r.json", tmp_path / "between")["photos"]
    assert (photos["count"], photos["count_alone"], photos["count_with_frames"]) == (2, 0, 2)
    assert (photos["registered_alone"], photos["registered_with_frames"]) == (0, 100)
    assert "registers 0 alone and 2 with the generated frames" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give result directories, or --model and --data"),
        (["a", "--views", "2"], "--views is for generating"),
        (["absent"], "does not exist"),
        (["a", "broken"], "Cannot read the image"),
        (["a", "--reference", "short"], "has 3 frames, its result 4"),
        (["a", "--reference", "small"], "is 12×12, smaller than its result"),
        (["a/view_0.mp4"], "neither a camera file nor a reference"),
        (["a", "--workers", "0"], "workers must be 1 or more.* Change --workers"),
        (["a", "--weights", "absent"], "not a directory of weights"),
        (["a", "--features", "x"], "give --reference"),
    ],
)
def test_invalid_input_is_rejected_before_any_output(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(write_uniform_result(tmp_path / "a"), "broken")
    (tmp_path / "broken/frames/view_0/002.png").write_bytes(b"")
    write_uniform_result(tmp_path / "short", frames=3)
    Result(np.zeros((1, 4, 12, 12, 3), np.uint8), [preset("static", 4)]).save("small")
    with pytest.raises(SystemExit, match=message):
        run_evaluate(tmp_path / "r.json", *arguments)
    assert not list(tmp_path.glob("r.*"))


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["transforms_json/fox", "colmap/sceaux_txt"])
def test_real_frames_score_higher_with_true_than_inverted_cameras(samples, tmp_path, scene):
    videos = read_videos(samples / scene)
    frames = np.array(
        [media.fit_image(media.read_image(f), (256, 256)) for f in videos.frames[0, :14]]
    )
    true = videos.cameras[0][:14].cropped((256, 256))
    inverted = Cameras(np.linalg.inv(true.camera_to_world), true.intrinsics)
    for name, cameras in {"true": true, "inverted": inverted}.items():
        Result(frames[None], [cameras]).save(tmp_path / name)
    first = run_evaluate(tmp_path / "first.json", tmp_path / "true", "--workers", 1)
    wrong = run_evaluate(tmp_path / "wrong.json", tmp_path / "inverted")
    print(scene, first["rotation_auc"], wrong["rotation_auc"])
    assert first["rotation_auc"]["20"] > 90
    assert wrong["rotation_auc"]["20"] < 50
    again = run_evaluate(
        tmp_path / "again.json", tmp_path / "true", tmp_path / "inverted", "--workers", 4
    )
    assert again["results"] == first["results"] + wrong["results"]
