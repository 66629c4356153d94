"""Generation through `Pipeline` and `cavia generate`, with a small SVD of random weights."""

import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from cavia_jax import Cameras, CaviaError, Pipeline, Result, sharding
from cavia_jax.cameras import pinhole
from cavia_jax.cameras.files import read_views
from cavia_jax.cli import main
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.models.config import Switches, UNetConfig, VideoSettings
from cavia_jax.models.model import Model
from cavia_jax.multiview import generation
from cavia_jax.multiview.conditioning import ConditioningInputs
from cavia_jax.sampling import memory
from cavia_jax.weights.folder import ModelFolder
from tests import svd
from tests.training.tiny import write_random_model

CAVIA = Switches(plucker=True, cross_frame=True, cross_view=True)
SMALL = dataclasses.replace(
    svd.CONFIG,
    unet=UNetConfig((32,), (2,), (False,), layers_per_block=0, id_features=8),
    autoencoder=dataclasses.replace(svd.CONFIG.autoencoder, widths=(32, 32), layers_per_block=1),
    switches=CAVIA,
    settings=VideoSettings(frames=3, size=(8, 12), steps=3),
)
IMAGE, OTHER_IMAGE = np.random.default_rng(0).integers(256, size=(2, 20, 20, 3), dtype=np.uint8)
VIEWS = ["orbit-left", "dolly-in"]
NOISE = svd.sample_normal(2, 3, 4, 6, 4)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_random_model(tmp_path_factory.mktemp("pipeline") / "model", SMALL).path


@pytest.fixture(scope="module")
def pipeline(model_directory):
    return Pipeline.load(model_directory)


def get_max_difference(a, b):
    return np.abs(a.astype(int) - b).max()


def record_weight_reads(monkeypatch):
    """Returns a list that gains the networks' names whenever weights are read from a model."""
    reads, load_like = [], ModelFolder.load_like

    def record_and_load(model_folder, shapes, mesh=None):
        reads.append(sorted(shapes))
        return load_like(model_folder, shapes, mesh)

    monkeypatch.setattr(ModelFolder, "load_like", record_and_load)
    return reads


def test_swapping_two_views_swaps_their_videos(pipeline):
    frames = pipeline(IMAGE, VIEWS, noise=NOISE).frames
    assert frames.shape == (2, 3, 8, 12, 3)
    assert (
        get_max_difference(pipeline(IMAGE, VIEWS[::-1], noise=NOISE[::-1]).frames, frames[::-1])
        <= 1
    )
    assert get_max_difference(pipeline(IMAGE, VIEWS[::-1], noise=NOISE).frames, frames) > 3


@pytest.mark.parametrize("cross_view", [False, True])
def test_views_interact_only_through_cross_view_attention(model_directory, cross_view):
    pipeline = Pipeline.load(model_directory, cross_view=cross_view)
    before = pipeline(IMAGE, VIEWS, noise=NOISE).frames
    after = pipeline(IMAGE, [VIEWS[0], "pan-right"], noise=np.stack([NOISE[0], -NOISE[1]])).frames
    assert (get_max_difference(before[0], after[0]) > 0) == cross_view


def test_guided_batch_equals_separate_runs(pipeline):
    def run(images, noise):
        poses = np.broadcast_to(np.eye(4, dtype=np.float32), (len(images), 2, 3, 4, 4))
        inputs = (
            ConditioningInputs(images, poses, poses[..., :3, :3]),
            np.zeros(len(images), "f"),
            0 * images.astype("f"),
        )
        networks = pipeline.model, pipeline.params
        conditions = generation.encode_conditions(*networks, *inputs)
        return generation.sample_latents(
            *networks, conditions, noise, resolve_sampling(SMALL, "default", 3, (1, 3))
        )

    images, noise = np.stack([IMAGE, OTHER_IMAGE])[:, :8, :12], jnp.stack([NOISE, -NOISE])
    alone = [run(images[i : i + 1], noise[i : i + 1])[0] for i in range(2)]
    np.testing.assert_allclose(run(images, noise), alone, atol=1e-4)


def test_new_inputs_and_settings_do_not_recompile(pipeline, caplog):
    first = pipeline(IMAGE, VIEWS).frames
    with jax.log_compiles():
        assert (
            get_max_difference(pipeline(IMAGE, VIEWS, progress=lambda *_: None).frames, first) == 0
        )
        for options in {"seed": 1}, {"guidance": (2, 4)}, {"steps": 5}, {"cond_aug": 0.5}:
            assert get_max_difference(pipeline(IMAGE, VIEWS, **options).frames, first) > 0
        pipeline(OTHER_IMAGE, ["pan-left", "static"])
    assert not [record.message for record in caplog.records if "Compiling" in record.message]


def test_mesh_gives_same_videos(model_directory, pipeline):
    sharded_pipeline = Pipeline.load(model_directory, mesh=sharding.MeshConfig(fsdp=2, view=2))
    assert not all(leaf.is_fully_replicated for leaf in jax.tree.leaves(sharded_pipeline.params))
    assert (
        get_max_difference(sharded_pipeline(IMAGE, VIEWS).frames, pipeline(IMAGE, VIEWS).frames)
        <= 1
    )


def test_cameras_are_cropped_and_resampled(pipeline):
    poses = np.tile(np.eye(4), (9, 1, 1))
    poses[:, 0, 3] = np.linspace(5, 45, 9)
    view = pipeline(IMAGE, [Cameras(poses, pinhole(0.5, 0.5 * 16 / 9))] * 2).cameras[0]
    np.testing.assert_allclose(view.positions[:, 0], [0, 0.5, 1], atol=1e-9)
    np.testing.assert_allclose(view.intrinsics[0].diagonal()[:2] * [12, 8], 0.5 * 8 * 16 / 9)


def test_plain_svd_refuses_cameras_with_training_hint(model_directory):
    plain = Pipeline.load(model_directory, plucker=False, cross_frame=False, cross_view=False)
    assert plain(IMAGE).frames.shape == (1, 3, 8, 12, 3)
    with pytest.raises(CaviaError, match="cavia train"):
        plain(IMAGE, ["pan-left"])


def test_non_finite_output_raises(pipeline):
    broken = jax.tree.map(lambda leaf: leaf * 1e30, pipeline.params)
    with pytest.raises(CaviaError, match="not finite"):
        Pipeline(pipeline.model, broken)(IMAGE, VIEWS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size 9x12", "Nearest: 8×12 or 10×12"),
        ("--steps 0", "steps must be"),
        ("--frames 100000", "frames must be"),
        ("--frames 200 --size 4096", "more than the limit"),
        ("--guidance nan", "guidance must be"),
        ("--seed -1", "seed must be"),
        ("--camera walk.txt", "does not exist"),
        ("--out .", "already exists"),
    ],
)
def test_bad_input_is_refused_before_weights_load(
    model_directory, tmp_path, monkeypatch, flags, message
):
    monkeypatch.setattr(ModelFolder, "load_like", None)
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("in.png")
    with pytest.raises(SystemExit, match=message):
        main(
            ["generate", "in.png", "--model", str(model_directory), "--out", "out", *flags.split()]
        )
    assert [file.name for file in tmp_path.iterdir()] == ["in.png"]


def test_result_directory_reproduces_its_result(model_directory, pipeline, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "in.png")
    output_directory = tmp_path / "out"
    main(
        [
            "generate",
            str(tmp_path / "in.png"),
            f"--model={model_directory}",
            "--seed=4",
            f"--out={output_directory}",
        ]
    )
    assert Image.open(output_directory / "grid.gif").size == (24, 8)
    assert all((output_directory / f"view_{view}.mp4").stat().st_size for view in range(2))
    saved = np.stack([Image.open(file) for file in sorted(output_directory.glob("frames/*/*.png"))])

    run = json.loads((output_directory / "run.json").read_text())
    assert (run["fps"], run["model"]["path"]) == (7, str(model_directory))
    options = {key: run[key] for key in ("seed", "steps", "frames", "size", "guidance", "cond_aug")}
    repeated = pipeline(
        output_directory / "input.png", read_views(output_directory), normalize=False, **options
    )
    assert get_max_difference(repeated.frames.reshape(saved.shape), saved) <= 1
    with pytest.raises(CaviaError, match="already exists"):
        repeated.save(output_directory)


@pytest.fixture
def generate_for_directory(model_directory, tmp_path, monkeypatch):
    """Runs the command on a folder of two photos."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    Image.fromarray(IMAGE).save("photos/a.png")
    Image.fromarray(OTHER_IMAGE).save("photos/b.v2.PNG")
    for name in ("notes.txt", "._a.png"):
        (tmp_path / "photos" / name).write_text("no image")
    return lambda *more: main(
        ["generate", "photos", *more, f"--model={model_directory}", "--out=out"]
    )


def test_many_images_load_model_once_and_resume(
    generate_for_directory, pipeline, tmp_path, monkeypatch, capsys
):
    loads = record_weight_reads(monkeypatch)
    generate_for_directory()
    assert len(loads) == 1
    expected = pipeline(OTHER_IMAGE, ["orbit-left", "orbit-right"]).frames
    assert get_max_difference(Result.load("out/b.v2").frames, expected) == 0

    shutil.rmtree("out/b.v2")
    modification_time = (tmp_path / "out/a/run.json").stat().st_mtime_ns
    generate_for_directory()
    assert get_max_difference(Result.load("out/b.v2").frames, expected) == 0
    assert (tmp_path / "out/a/run.json").stat().st_mtime_ns == modification_time
    generate_for_directory()
    assert (len(loads), capsys.readouterr().out.count("This run made 0")) == (2, 1)

    for flags, change in (["--seed=1"], "seed"), (["--camera=pan", "--camera=tilt"], "cameras"):
        with pytest.raises(SystemExit, match=f"made with another value of {change}"):
            generate_for_directory(*flags)
    Image.fromarray(OTHER_IMAGE).save("photos/a.png")
    with pytest.raises(SystemExit, match="made with another value of image"):
        generate_for_directory()


@pytest.mark.parametrize("was_fingerprinted", [True, False])
def test_many_images_refuse_retrained_model(generate_for_directory, tmp_path, was_fingerprinted):
    command = ["generate", "photos", "--model=model", "--out=out"]
    write_random_model("model", SMALL)
    main(command)
    if not was_fingerprinted:
        for file in tmp_path.glob("out/*/run.json"):
            record = json.loads(file.read_text())
            del record["model"]["fingerprint"]
            file.write_text(json.dumps(record))
    shutil.rmtree("model")
    write_random_model("model", SMALL, seed=1)
    with pytest.raises(SystemExit, match="made with another model's weights"):
        main(command)


def test_many_images_resume_in_bucket(generate_for_directory, model_directory, bucket, capsys):
    command = ["generate", "photos", f"--model={model_directory}", "--out=gs://bucket/out"]
    main(command)
    (bucket / "out/a").rmtree()
    main(command)
    assert "All 2 results are in gs://bucket/out. This run made 1." in capsys.readouterr().out
    assert Result.load("gs://bucket/out/a").frames.shape == (2, 3, 8, 12, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A.jpg"], "would share"),
        (["photos/notes.txt"], "notes.txt"),
        (["--depth=d.npy"], "one image"),
    ],
)
def test_one_bad_image_stops_all_before_weights_load(
    generate_for_directory, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.setattr(ModelFolder, "load_like", None)
    with pytest.raises(SystemExit, match=message):
        generate_for_directory(*arguments)
    assert not (tmp_path / "out").exists()


def test_weights_load_per_stage_when_memory_is_short(model_directory, pipeline, monkeypatch):
    expected, constrained_pipeline = pipeline(IMAGE, VIEWS).frames, Pipeline.load(model_directory)
    activation_bytes = max(
        generation.estimate_activation_bytes(
            constrained_pipeline.model, expected.shape[:4], True
        ).values()
    )
    monkeypatch.setattr(memory, "get_available_memory_bytes", lambda: activation_bytes - 1)
    reads = record_weight_reads(monkeypatch)
    assert get_max_difference(constrained_pipeline(IMAGE, VIEWS).frames, expected) == 0
    assert reads == [["clip", "encoder"], ["unet"], ["decoder"]]
    with pytest.raises(CaviaError, match=r"2 views × 3 frames at 8×12 need about"):
        constrained_pipeline(IMAGE, VIEWS)


def test_evicted_weights_return_with_their_edits(model_directory, pipeline, monkeypatch):
    edited_pipeline = Pipeline.load(model_directory)
    edited_pipeline.params["unet"]["conv_in"]["kernel"] *= -1
    expected = edited_pipeline(IMAGE, VIEWS).frames
    assert get_max_difference(pipeline(IMAGE, VIEWS).frames, expected) > 10
    peaks = generation.estimate_activation_bytes(pipeline.model, expected.shape[:4], True)
    reads = record_weight_reads(monkeypatch)

    with monkeypatch.context() as patch:
        patch.setattr(memory, "get_available_memory_bytes", lambda: max(peaks.values()) - 1)
        assert get_max_difference(edited_pipeline(IMAGE, VIEWS).frames, expected) == 0
    assert len(reads) == 3
    for _ in range(2):
        assert get_max_difference(edited_pipeline(IMAGE, VIEWS).frames, expected) == 0
    assert reads[3:] == [["clip", "decoder", "encoder", "unet"]]


def test_low_memory_pipeline_keeps_its_weights_when_directory_is_replaced(pipeline, tmp_path):
    low_memory_pipeline = Pipeline.load(write_random_model(tmp_path, SMALL).path, low_memory=True)
    shutil.rmtree(tmp_path)
    write_random_model(tmp_path, SMALL, seed=1)
    actual, expected = (run(IMAGE, VIEWS).frames for run in (low_memory_pipeline, pipeline))
    assert get_max_difference(actual, expected) == 0


def test_small_request_skips_memory_tracing(pipeline, monkeypatch):
    monkeypatch.setattr(generation, "estimate_activation_bytes", None)
    assert pipeline(IMAGE, VIEWS).frames.any()


@pytest.mark.parametrize("switches", [CAVIA, Switches(warp=True)])
def test_memory_bound_exceeds_traced_estimate(switches):
    config, video = dataclasses.replace(SMALL, switches=switches), (2, 14, 256, 256)
    traced_bytes = max(generation.estimate_activation_bytes(Model(config), video, True).values())
    assert traced_bytes < generation.bound_activation_bytes(config, video) < 20 * traced_bytes


def test_allocation_failure_raises_cavia_error(pipeline):
    with pytest.raises(CaviaError, match="Out of memory"):
        pipeline(IMAGE, VIEWS, callback=lambda _: jnp.zeros((2**24, 2**24)).block_until_ready())


def test_parent_cgroup_limit_applies(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "job/memory.max").write_text("1000\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    assert memory.get_available_memory_bytes() > 0
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUPS_FILE", tmp_path / "own")
    assert memory.get_available_memory_bytes() == 0


def test_oversized_request_exits_with_one_line(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "in.png")
    arguments = "generate in.png --model demo --size 2048 --out out"
    command = f"ulimit -v 6000000; {sys.executable} -m cavia_jax.cli {arguments}"
    process = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 1
    assert "14 frames at 2048×2048 need about" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr


def test_result_validates_cameras_against_frames():
    cameras = Cameras(np.tile(np.eye(4), (3, 1, 1)), pinhole(1, 1))
    assert Result(np.zeros((5, 3, 4, 4, 3), np.uint8), [cameras] * 5).grid().shape == (3, 8, 12, 3)
    with pytest.raises(CaviaError, match="2 Cameras of 3 frames"):
        Result(np.zeros((2, 3, 4, 4, 3), np.uint8), [cameras])


@pytest.mark.parametrize(
    ("code", "heavy_modules"),
    [
        ("from cavia_jax.cli import build_parser; build_parser()", "jax numpy"),
        (
            "import cavia_jax.multiview.pipeline, cavia_jax.weights.converters.conversion",
            "torch av tensorflow_datasets",
        ),
        (
            "import cavia_jax; cavia_jax.Pipeline, cavia_jax.Interpolator",
            "grain cavia_jax.training",
        ),
    ],
)
def test_heavy_libraries_are_not_imported(code, heavy_modules):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    assert not set(heavy_modules.split()) & set(subprocess.check_output(command, text=True).split())
