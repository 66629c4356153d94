"""Given frames and windows, in generation and in training."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from PIL import Image

from cavia_jax import CaviaError, Pipeline, Result
from cavia_jax.cameras.path import Unit
from cavia_jax.cli import main
from cavia_jax.data.packing import Packer
from cavia_jax.io.media import write_video
from cavia_jax.models.config import (
    AutoencoderConfig,
    ModelConfig,
    Switches,
    UNetConfig,
    VideoSettings,
)
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.multiview.frame_masks import MASK_KINDS, FrameMaskConfig
from cavia_jax.multiview.request import make_request
from cavia_jax.multiview.video_builder import VideoBuilder
from cavia_jax.multiview.windows import Windows
from cavia_jax.sharding import make_abstract_mesh
from cavia_jax.training import hardware, plan
from cavia_jax.training.config import read_config
from cavia_jax.weights.finding import open_model
from tests.data import test_scene_depth as wall
from tests.data.footage import make_indexed_clip, read_frame_indices
from tests.data.test_packing import SIZE, make_record
from tests.training import tiny

CONFIG = ModelConfig(
    UNetConfig((8,), (1,), (False,), layers_per_block=0, id_features=8, norm_groups=2),
    Switches(plucker=True, cross_view=True, conditioning_frames=True),
    VideoSettings(frames=4, size=(8, 8), steps=2, guidance=(1.0, 1.0)),
    autoencoder=None,
    clip=None,
)
IMAGE, *OTHERS = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
VIEWS = ["truck-left", "arc-up"]


def with_switches(config, **switches):
    return dataclasses.replace(config, switches=dataclasses.replace(config.switches, **switches))


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return tiny.write_random_model(tmp_path_factory.mktemp("given") / "model", CONFIG).path


@pytest.fixture(scope="module")
def pipeline(model_directory):
    return Pipeline.load(model_directory)


def test_switch_without_given_frames_changes_nothing(pipeline):
    unet = {name: x for name, x in pipeline.params["unet"].items() if name != "conv_given"}
    model = type(pipeline.model)(with_switches(CONFIG, conditioning_frames=False))
    expected = Pipeline(model, {"unet": unet})(IMAGE, VIEWS).frames
    np.testing.assert_array_equal(pipeline(IMAGE, VIEWS).frames, expected)


@pytest.mark.parametrize(
    "autoencoder", [None, pytest.param(AutoencoderConfig((32, 32), 1), marks=pytest.mark.slow)]
)
def test_given_frames_return_exactly_and_affect_other_view(tmp_path, autoencoder):
    config = dataclasses.replace(CONFIG, autoencoder=autoencoder)
    pipeline = Pipeline.load(tiny.write_random_model(tmp_path, config).path)
    first, second = (
        pipeline(IMAGE, VIEWS, conditioning_frames={(0, 1): OTHERS[0], (0, -1): last}).frames
        for last in OTHERS[1:]
    )
    np.testing.assert_array_equal(first[0, [0, 1, 3]], [IMAGE, *OTHERS[:2]])
    assert (first[1, 1:] != second[1, 1:]).mean() > 0.1  # 0 if the frame is only pasted in


def test_long_video_continues_from_its_own_frames_in_one_program(pipeline):
    short = pipeline(IMAGE, VIEWS, conditioning_frames={(0, 1): OTHERS[0]})
    steps = []
    with jax.no_tracing():
        result = pipeline(IMAGE, VIEWS, frames=9, fps=24, progress=lambda *x: steps.append(x))
    assert (result.frames.shape, result.fps, short.fps) == ((2, 9, 8, 8, 3), 24, 7)
    assert steps[-1] == (8, 8)
    assert len({frame.tobytes() for frame in result.frames[1]}) == 9
    np.testing.assert_allclose(result.cameras[0].positions[-1], (-1, 0, 0))


@pytest.mark.parametrize("continuation", ["prefix", "last frame"])
def test_windows_cover_every_frame_and_overlap(continuation):
    rng = np.random.default_rng(0)
    for frames, length in rng.integers(2, 40, (200, 2)):
        windows = Windows(frames, min(length, frames), continuation)
        spans = [set(windows.get_frame_indices(start)) for start in windows.starts]
        assert set().union(*spans) == set(range(frames))
        for previous, span in itertools.pairwise(spans):
            assert len(previous & span) == windows.overlap < len(span)


def get_second_window(config, **options):
    request = make_request(config, IMAGE, VIEWS, frames=10, window=4, **options)
    video = VideoBuilder(request)
    video.add_window(0, np.arange(8, dtype=np.uint8).reshape(1, 2, 4, 1, 1, 1) + 0 * IMAGE)
    samples = video.make_samples(request.windows.starts[1])
    return request, [inputs for (inputs, *_), _ in samples]


def test_later_window_is_posed_relative_to_its_image():
    request, [inputs] = get_second_window(CONFIG)
    assert (inputs.image == 2).all()
    assert inputs.given.frames[inputs.given.mask][:, 0, 0, 0].tolist() == [2, 3, 6, 7]
    origin = request.cameras[0].camera_to_world[2]
    expected = [path.camera_to_world[2:6] for path in request.cameras]
    np.testing.assert_allclose(origin @ inputs.camera_to_world, expected, atol=1e-6)


def test_model_without_switch_continues_each_view_from_its_last_frame():
    request, samples = get_second_window(with_switches(CONFIG, conditioning_frames=False))
    assert "continues from the last" in request.warnings[0].message
    assert [inputs.image.max() for inputs in samples] == [3, 7]
    for inputs in samples:
        np.testing.assert_array_equal(inputs.camera_to_world[0, 0], np.eye(4))


def test_cross_view_model_without_switch_keeps_one_window():
    request = make_request(with_switches(CONFIG, conditioning_frames=False), IMAGE, VIEWS, frames=9)
    assert (request.windows.length, request.warnings) == (9, ())


def test_normalized_model_gets_one_scale_with_farthest_window_at_one():
    config = dataclasses.replace(CONFIG, unit=Unit(normalized=True))
    request = make_request(config, IMAGE, "dolly-in", frames=10)
    np.testing.assert_allclose(request.cameras[0].positions[:, 2], np.arange(10) / 3)


def test_command_takes_frames_video_and_earlier_result(model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("first.png")
    Image.fromarray(OTHERS[0]).save("a=b.png")
    write_video(
        tmp_path / "clip.mp4", np.uint8(40 * np.arange(6)[:, None, None, None] + 0 * IMAGE), 12
    )

    def generate(arguments, output_directory):
        main(
            [
                "generate",
                *arguments.split(),
                f"--model={model_directory}",
                "--out",
                output_directory,
            ]
        )
        return Result.load(output_directory)

    assert (
        generate("first.png --conditioning-frame 1:-1=a=b.png", "a").frames[1, 3] == OTHERS[0]
    ).all()
    assert json.loads((tmp_path / "a/run.json").read_text())["conditioning_frames"] == {
        "1:-1": "a=b.png"
    }

    video = generate("clip.mp4 --source-camera pan-left --camera arc-up", "b")
    assert (video.fps, video.record["cameras"]) == (12, ["pan-left", "arc-up"])
    np.testing.assert_allclose(video.frames[0].mean((1, 2, 3)), 40 * np.arange(6), atol=2)

    Result(video.frames[:1], video.cameras[1:]).save("c")
    extended = generate("c --camera truck-left", "d")
    np.testing.assert_array_equal(extended.frames[0], video.frames[0])
    final_positions = [path.positions[-1] for path in extended.cameras]
    np.testing.assert_allclose(
        final_positions, [video.cameras[1].positions[-1], (-1, 0, 0)], atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conditioning_frames": {(2, 1): IMAGE}}, "view must be an integer from 0 to 1"),
        ({"conditioning_frames": {(0, 4): IMAGE}}, "from -3 to 3"),
        ({"conditioning_frames": {(0, 0): IMAGE}}, "is the input image"),
        ({"conditioning_frames": {(0, 3): IMAGE, (0, -1): IMAGE}}, "given twice"),
        ({"conditioning_frames": {3: IMAGE}}, r"is \(view, frame\)"),
        ({"source_camera": "static"}, "no video"),
        ({"frames": 10_001}, "frames must be"),
        ({"frames": 5, "window": 1}, "window must be at least 2"),
        ({"fps": 0}, "fps must be"),
    ],
)
def test_invalid_option_is_refused(options, message):
    with pytest.raises(CaviaError, match=message):
        make_request(CONFIG, IMAGE, VIEWS, **options)


def test_model_without_switch_refuses_given_frames():
    with pytest.raises(CaviaError, match="takes one image"):
        make_request(open_model("demo").config, IMAGE, conditioning_frames={(0, 1): IMAGE})


def sample_masks(kind, is_shifted=False):
    config = FrameMaskConfig(**dict.fromkeys(MASK_KINDS, 0) | {kind: 1})
    poses = np.tile(np.eye(4, dtype=np.float32), (3, 8, 1, 1))
    poses[1, :, 0, 3] = is_shifted
    keys = jax.random.split(jax.random.key(0), 200)
    return np.asarray(jax.jit(jax.vmap(config.sample, (0, None)))(keys, poses))


def test_each_kind_of_mask_gives_its_frames():
    assert not sample_masks("none").any()
    for masks in sample_masks("prefix"), sample_masks("none", is_shifted=True):
        assert set(masks.sum(2).flat) == {1, 2, 3, 4}
        assert (np.sort(masks)[..., ::-1] == masks[:, :1]).all()
    ends = sample_masks("ends")
    assert (set(ends[..., -1].sum(1)), ends[..., 1:-1].any()) == ({1, 2, 3}, False)
    assert set(sample_masks("view").all(2).sum(1)) == {1, 2}
    assert sample_masks("scattered")[..., 1:].mean() == pytest.approx(0.2, abs=0.03)


def test_stored_clip_gives_windows_whose_views_start_apart():
    record, rng = make_record(make_indexed_clip(9)), np.random.default_rng(0)
    packer = Packer(2, 3, SIZE, unit=None, shift_probability=0.5)
    gaps = set()
    for sample in (packer(record, rng) for _ in range(30)):
        indices = np.array(read_frame_indices(sample["frames"]))
        poses = record.cameras.camera_to_world
        expected = np.linalg.inv(poses[indices[0, 0]]) @ poses[indices]
        np.testing.assert_allclose(sample["camera_to_world"], expected, atol=1e-4)
        gaps.add(np.ptp(indices[:, 0]))
    assert gaps == {0, 2, 4}


@pytest.mark.slow
def test_given_frames_carry_no_loss_and_live_windows_shift(tmp_path):
    config = tiny.make_config({"switches.conditioning_frames": True, "frame_masks.shifted": 0.5})
    experiment = MultiView(config)
    batch = experiment.streams("train")[0].get_batch(np.arange(8))
    first_poses = batch["camera_to_world"][:, :, 0]
    np.testing.assert_allclose(first_poses[:, 0] - np.eye(4), 0, atol=1e-5)
    assert 0 < (np.abs(first_poses[:, 1] - np.eye(4)).max((1, 2)) > 1e-3).sum() < 8

    params = tiny.write_random_model(tmp_path, experiment.model.config).load(np.float32)
    example = jax.jit(experiment.prepare)({}, batch, jax.random.split(jax.random.key(0), 8))
    given = example.conditions.given
    all_given = example.conditions._replace(given=given._replace(mask=given.mask | True))
    compute_losses = jax.jit(experiment.objective.losses)
    assert compute_losses(params, example).max() > 0.1
    assert not compute_losses(params, example._replace(conditions=all_given)).any()


@pytest.mark.slow
def test_full_size_step_with_switch_lowers_for_tpu_mesh():
    chip, chips = hardware.parse_hardware_name("v5p-256")
    config = read_config("extended")
    mesh = make_abstract_mesh(config.mesh.shape(chips), chip.kind)
    with jax.sharding.use_abstract_mesh(mesh):
        text = plan.trace_step(MultiView(config), mesh).lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 128" in text
    assert "tensor<320x3x3x5x" in text  # the weights that read the given frames


def request_wall_video(path, last_frame):
    options = {"frames": 7, "size": wall.SIZE, "conditioning_frames": {(0, -1): last_frame}}
    return make_request(open_model("photo").config, wall.TEXTURE, path, **options)


def test_posed_photos_give_scale_and_depth_to_photo_model():
    *_, last_frame = wall.render_wall(wall.PATH)
    request = request_wall_video(wall.PATH.scaled(20), last_frame)
    assert (request.record["scene_scale"]["evidence"], request.warnings) == ("posed frames", ())
    np.testing.assert_allclose(request.cameras[0].positions, wall.PATH.positions, rtol=0.1)
    depths = [np.median(depth) for depth in (request.depth, request.photo_depths[0, 6])]
    np.testing.assert_allclose(depths, (3, 2.4), rtol=0.1)
    assert "do not fit" in request_wall_video("pedestal-up", last_frame).warnings[0].message
