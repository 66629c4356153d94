"""Tests which frames of a test clip become the input, the cameras and the reference."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

from cavia_jax import CaviaError, Pipeline, Result
from cavia_jax.cameras import normalize_paths
from cavia_jax.cli import main
from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.evaluation import protocol
from cavia_jax.evaluation.protocol import Benchmark, Protocol
from cavia_jax.evaluation.videos import read_scene_cameras
from cavia_jax.multiview.pipeline import override_switches
from cavia_jax.training.config import read_config
from cavia_jax.weights.finding import open_model
from tests.cameras.geometry import assert_cameras_close
from tests.data.footage import make_indexed_clip, make_scenes, read_frame_indices
from tests.training import tiny

LONG_CLIPS = [make_indexed_clip(60, seed=seed, size=32) for seed in range(3)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    scenes = make_scenes(make_indexed_clip(13), *LONG_CLIPS, split="test")
    scenes += make_scenes(make_indexed_clip(60), split="train", prefix="seen")
    directory = tmp_path_factory.mktemp("data")
    build_store(scenes, directory, BuildSettings(size=(32, 32)))
    return str(directory)


@pytest.fixture
def requests(monkeypatch):
    """Replaces the model with one that repeats its input, and returns the requests it gets."""
    recorded = []

    class RepeatInputPipeline:
        def run_batch(self, batch):
            recorded.extend({id(request): request for request in batch}.values())
            return [
                Result(
                    np.broadcast_to(
                        request.image, (*request.noise.shape[:2], *request.image.shape)
                    ),
                    request.cameras,
                )
                for request in batch
            ]

    monkeypatch.setattr(Pipeline, "load", lambda *_, **__: RepeatInputPipeline())
    return recorded


@pytest.mark.parametrize(
    ("views", "stride", "expected"),
    [(1, 3, [range(0, 42, 3)]), (2, 1, [range(13, -1, -1), range(13, 27)])],
)
def test_paper_protocols_select_expected_frames(data, requests, tmp_path, views, stride, expected):
    benchmark = Benchmark(Protocol("demo", data, views, stride=stride, size=(32, 32)), 1000)
    pairs = benchmark.generate(tmp_path)
    assert sorted(path.name.split("-")[1] for path in pairs) == ["scene1", "scene2", "scene3"]
    assert (benchmark.description["test_clips"], benchmark.description["usable_clips"]) == (4, 3)
    for (result, reference), request in zip(pairs.items(), requests, strict=True):
        np.testing.assert_array_equal(read_frame_indices(Result.load(reference).frames), expected)
        assert read_frame_indices(request.image) == expected[0][0]
        source = LONG_CLIPS[int(result.name[-1]) - 1].views[0].cameras
        paths = normalize_paths([source[list(view)] for view in expected])
        for actual, expected_cameras in zip(Result.load(result).cameras, paths, strict=True):
            assert_cameras_close(actual, expected_cameras, 1e-5)
    assert len({request.record["seed"] for request in requests}) == 3


def test_model_without_cameras_uses_dynamic_clip_views(requests, tmp_path, monkeypatch):
    demo = open_model("demo")
    plain = dataclasses.replace(demo, config=override_switches(demo.config, plucker=False))
    monkeypatch.setattr(protocol, "open_model", lambda *_, **__: plain)
    scenes = make_scenes(make_indexed_clip(5, "dynamic", views=3), split="test")
    build_store(scenes, tmp_path / "data", BuildSettings(size=(16, 16)))
    settings = Protocol("demo", str(tmp_path / "data"), views=2, frames=3, stride=2)
    ((result, reference),) = Benchmark(settings, 1).generate(tmp_path).items()
    assert read_frame_indices(Result.load(reference).frames).tolist() == [[0, 2, 4], [0, 7, 9]]
    assert max(
        np.linalg.norm(view.positions, axis=1).max() for view in Result.load(result).cameras
    ) == pytest.approx(1)


def test_generation_resumes_only_with_same_settings(data, requests, tmp_path):
    def generate(count, **settings):
        return Benchmark(Protocol("demo", data, frames=3, **settings), count).generate(tmp_path)

    first, second = generate(1), generate(2)
    assert list(second)[:1] == list(first)
    assert len(requests) == 2
    with pytest.raises(CaviaError, match="made with another stride"):
        generate(2, stride=2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"views": 2, "stride": 4}, "a static clip needs 105 frames"),
        ({"size": (64, 32)}, "holds frames of 32x32, and enlarging them"),
        ({"stride": 0}, "stride must be 1 or more.*\nChange --stride"),
        ({"steps": 0}, "steps must be an integer from 1"),
    ],
)
def test_invalid_settings_are_rejected_before_model_loads(data, settings, message):
    with pytest.raises(CaviaError, match=message):
        Benchmark(Protocol("demo", data, **settings), 10)


def test_one_corrected_test_clip_is_refused(requests, tmp_path):
    def build_and_generate(clips):
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        build_store(make_scenes(*clips, split="test"), tmp_path / "set", BuildSettings((8, 8)))
        Benchmark(Protocol("demo", str(tmp_path / "set"), frames=3), 1).generate(tmp_path / "work")

    clips = [make_indexed_clip(3, seed=seed) for seed in range(40)]
    build_and_generate(clips)
    build_and_generate(clips)
    assert len(requests) == 1
    clips[1] = make_indexed_clip(3, seed=99)  # the same frames, and not a clip of the sample
    with pytest.raises(CaviaError, match="made with other cameras"):
        build_and_generate(clips)


def test_model_name_stays_text_under_table(data, requests, tmp_path):
    name = tmp_path / "<img src=x> *a* [b](c) _d_"
    shutil.copytree(open_model("demo").path, name)
    options = ["--size=32", "--frames=3", "--count=1", f"--weights={tmp_path}", f"--data={data}"]
    main(["evaluate", *options, f"--model={name}", f"--out={tmp_path / 'report.json'}"])
    lines = (tmp_path / "report.table.md").read_text().splitlines()
    [sentence] = [line for line in lines if line.startswith("- In PSNR")]
    assert r"/\<img src=x\> \*a\* \[b\](c) \_d\_ " in sentence


def test_default_size_and_stride_fit_clips(data):
    fitted = Benchmark(Protocol("demo", data, views=2), 10).description
    assert (fitted["size"], fitted["stride"]) == ((32, 32), 2)
    assert Benchmark(Protocol("demo", data), 10).description["stride"] == 4


def test_general_rows_take_images_and_cameras_from_separate_stores(data, requests, tmp_path):
    scenes = make_scenes(make_indexed_clip(5, "monocular", size=32), split="test")
    build_store(scenes, tmp_path / "videos", BuildSettings(size=(32, 32)))
    base_protocol = Protocol("demo", data, views=2, frames=3)
    Benchmark(base_protocol, 1).generate(tmp_path / "own")
    general = Benchmark(dataclasses.replace(base_protocol, general=str(tmp_path / "videos")), 5)
    (reference,) = general.generate(tmp_path / "general").values()
    assert read_frame_indices(Result.load(reference).frames).tolist() == [[0, 1, 2]]
    assert [read_frame_indices(request.image) for request in requests] == [8, 0]
    for paths in zip(*(request.cameras for request in requests), strict=True):
        assert_cameras_close(*paths, 1e-9)


def test_multi_device_results_match_single_device(data, tmp_path, monkeypatch):
    model = tiny.write_random_model(tmp_path / "model", tiny.make_config().model(None)).path
    devices, videos = jax.local_devices(), []
    for count in (1, 4):
        monkeypatch.setattr(jax, "local_devices", lambda count=count: devices[:count])
        pairs = Benchmark(Protocol(str(model), data, frames=2), 4).generate(tmp_path / str(count))
        videos.append(np.array([Result.load(result).frames for result in pairs], int))
    assert np.abs(videos[0] - videos[1]).max() <= 1 < np.abs(videos[0][0] - videos[0][1]).mean()


def test_protocol_prints_paper_table_for_several_models(data, requests, tmp_path, capsys):
    options = "--protocol table2 --model demo demo --size 32 --frames 3 --count 2 --matcher sift"
    paths = ["--data", data, "--weights", str(tmp_path), "--out", str(tmp_path / "report.json")]
    main(["evaluate", *options.split(), *paths])
    assert {(len(request.cameras), request.plan.steps) for request in requests} == {(2, 25)}
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["samples"], report["videos"], report["method"]["focal_length"]) == (
        2,
        4,
        "estimated",
    )
    first, second, repeated, _, real = report["rows"]
    assert report["psnr"] == first["psnr"] == second["psnr"] == repeated["psnr"] < real["psnr"] - 10
    assert first["psnr_gains"]["first_frame"]["value"] == 0

    lines = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in capsys.readouterr().out.splitlines()
    ]
    assert ["Real10K", "Paper: Cavia", "8.82", "94.86", "23.9 / 37.4 / 52.9"] in [
        x[:5] for x in lines
    ]
    assert (
        "differs from its protocol in: count, frames, size, matcher"
        in (tmp_path / "report.table.md").read_text()
    )


def test_models_tied_to_scene_keep_scene_units(requests, tmp_path):
    clip = make_indexed_clip(14, size=32)
    scenes = make_scenes(clip, split="test") + make_scenes(clip, split="train", prefix="seen")
    build_store(scenes, tmp_path / "set", BuildSettings(size=(32, 32), scene_units=True))

    def get_max_translation(cameras):
        return np.linalg.norm(cameras[..., :3, 3], axis=-1).max()

    scene_translation = get_max_translation(clip.views[0].cameras.relative().camera_to_world)
    assert abs(scene_translation - 1) > 0.2
    for model, expected in ("photo", scene_translation), ("demo", scene_translation):
        settings = Protocol(model, str(tmp_path / "set"), stride=1)
        [reference] = Benchmark(settings, 1).generate(tmp_path / model).values()
        assert get_max_translation(requests[-1].cameras[0].camera_to_world) == pytest.approx(
            expected, rel=1e-4
        )
        assert get_max_translation(
            read_scene_cameras(reference)[0].camera_to_world
        ) == pytest.approx(scene_translation, rel=1e-4)

    overrides = {"data_dir": str(tmp_path / "set"), "size": (32, 32)}
    for model, normalized in ("photo", False), ("demo", True):
        config = read_config("footage", overrides | {"init_from": model})
        [stream] = config.experiment.open(config).streams("train")
        actual = get_max_translation(stream.get_batch(np.arange(1))["camera_to_world"])
        assert (actual == pytest.approx(1, abs=0.01)) == normalized
