"""The command itself, in processes of its own: several at once, and killed."""

import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from cavia_jax.cli import main
from cavia_jax.training.loop import train
from cavia_jax.weights.folder import ModelFolder
from cavia_jax.weights.runs import list_checkpoint_steps
from tests.training import tiny, toy
from tests.training.processes import (
    ROOT,
    TIMEOUT_SECONDS,
    make_train_flags,
    wait_for_exit,
    wait_until,
)


def count_metric_rows(workdir):
    file = workdir / "metrics.jsonl"
    return file.read_text().count("\n") if file.exists() else 0


def test_two_processes_match_one_and_disable_unshared_cache(launch, tmp_path):
    caches = [{"JAX_COMPILATION_CACHE_DIR": str(tmp_path / name)} for name in ("here", "there")]
    caches = [env | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"} for env in caches]
    logs = wait_for_exit(launch(toy.__file__, [tmp_path / "two"] * 2, {}, caches))
    assert "Sharded gradients are within" in logs[0]
    expected = toy.train(tmp_path / "one")
    np.testing.assert_allclose(toy.read_kernel(tmp_path / "two/model"), expected, atol=1e-5)
    np.testing.assert_allclose(
        *(tiny.read_losses(tmp_path / run) for run in ("two", "one")), rtol=1e-5
    )
    # From before the processes compared their directories.
    assert list((tmp_path / "here").iterdir())
    assert not list((tmp_path / "here").glob("jit_step*"))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"mesh.view": 2}, {"mesh.spatial": 4}], ids=str)
def test_two_processes_fine_tune_unet_like_one(mesh, launch, pretrained_model, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    keys = {"sources": {"synthetic-dynamic": 0.7, "synthetic-monocular": 0.3}}
    keys |= {
        "init_from": str(pretrained_model.path),
        "validation.batches": 1,
        "validation.videos": 1,
    }
    keys |= {"validation.every": 4, "validation.videos_every": 4}
    logs = wait_for_exit(launch(tiny.__file__, [two] * 2, keys | mesh))
    assert sorted(re.findall(r"Compiling the step for 8 × (\d) views", logs[0])) == ["1", "2"]

    train(tiny.make_config(keys), one, devices=jax.devices()[:1])
    actual, expected = (np.array(tiny.read_losses(run)) for run in (two, one))
    print("The losses differ by", np.abs(actual / expected - 1).max())
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    actual, expected = (tiny.read_metrics(run)[-1] for run in (two, one))
    for name in ("validation_loss", "sample_motion"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-3)
    assert actual["camera_gap"] == pytest.approx(expected["camera_gap"], abs=1e-5)


@pytest.mark.slow
def test_preemption_stops_both_processes_at_resumable_step(launch, tmp_path):
    run, keys = tmp_path / "run", {"steps": 100_000, "checkpoint_every": 100_000}
    pair = launch(toy.__file__, [run] * 2, keys)
    wait_until(lambda: count_metric_rows(run) >= 2, lambda: pair[0][0].poll() is None)
    pair[1][0].send_signal(signal.SIGTERM)
    wait_for_exit(pair, expected_code=143)
    (step,) = list_checkpoint_steps(run / "checkpoints")
    assert step == count_metric_rows(run)

    for workdir in (run, tmp_path / "unbroken"):
        toy.train(workdir, **keys | {"steps": step + 3})
    actual, expected = (
        np.array(tiny.read_losses(directory)) for directory in (run, tmp_path / "unbroken")
    )
    print(f"Stopped at step {step}; differs by", np.abs(actual / expected - 1).max())
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.slow
def test_corruption_on_one_process_rolls_back_both(launch, tmp_path):
    run = tmp_path / "run"
    wait_for_exit(launch(toy.__file__, [run] * 2, {}))
    expected = toy.read_kernel((run / "model").rename(tmp_path / "model"))
    for file in run.glob("checkpoints/6/default/ocdbt.process_1/d/*"):
        os.truncate(file, 100)
    assert "step 6 is corrupt" in wait_for_exit(launch(toy.__file__, [run] * 2, {}))[0]
    np.testing.assert_array_equal(toy.read_kernel(run / "model"), expected)


@pytest.mark.slow
def test_unshared_workdir_stops_both_processes(launch, tmp_path):
    logs = wait_for_exit(
        launch(toy.__file__, [tmp_path / "a", tmp_path / "b"], {}), expected_code=1
    )
    assert all("file system that all share" in log for log in logs)
    assert not (tmp_path / "a/config.json").exists()


LOSES_STORAGE = """
import errno, jax
from cavia_jax.io import storage
from cavia_jax.training import multihost
from tests.training import toy
from tests.training.toy import get_config

storage.RETRY_DELAYS_SECONDS, multihost.EXIT_TIMEOUT_SECONDS = (0,), 1.0

@storage.with_retries
def scale(step):
    if jax.process_index() == 1 and step > 3:
        raise OSError(errno.EIO, "Input/output error")
    return 1.0

toy.Toy.open = classmethod(lambda cls, config: cls(config, scale=scale))
"""


@pytest.mark.slow
def test_storage_loss_on_one_process_exits_both(launch, tmp_path):
    (config := tmp_path / "config.py").write_text(LOSES_STORAGE)
    pair = launch(config, [tmp_path / "run"] * 2, {})
    waiting, failed = (process.wait(TIMEOUT_SECONDS) for process, _ in pair)
    assert failed == 42
    assert waiting in (42, -signal.SIGABRT)  # its collective fails, or JAX ends it
    assert "Storage does not answer" in pair[1][1].read_text()
    assert list_checkpoint_steps(tmp_path / "run/checkpoints") == [2]


@pytest.mark.slow
def test_full_disk_prints_one_line(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    script = f"{limit}; from cavia_jax.cli import main; main()"
    command = [sys.executable, "-c", script, "train", *make_train_flags(toy.__file__, tmp_path, {})]
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    process = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    lines = [
        line for line in process.stderr.splitlines() if line and not line.startswith("Training")
    ]
    assert process.returncode == 1
    assert len(lines) == 2, process.stderr[:5000]
    assert lines[0].startswith("Compiling")
    assert "Is the disk full?" in lines[1]


@pytest.mark.slow
def test_run_killed_twenty_times_ends_bit_identical(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cavia_jax.training.loop"])  # spares each start its imports
    rng, run, reference_run = random.Random(0), tmp_path / "killed", tmp_path / "unbroken"

    def start(workdir, steps=100_000, every=3):
        arguments = make_train_flags(
            toy.__file__, workdir, {"steps": steps, "checkpoint_every": every}
        )
        process = context.Process(target=main, args=(["train", *arguments],), daemon=True)
        process.start()
        return process

    def is_saving():
        return any(run.glob("checkpoints/*tmp*"))

    during_saves = 0
    for kill in range(20):
        process, target_row_count = start(run), count_metric_rows(run) + rng.randint(1, 3)
        if kill % 4 == 0:  # while it starts
            time.sleep(rng.uniform(0, 1))
        else:
            wait_until(
                lambda target_row_count=target_row_count: (
                    count_metric_rows(run) >= target_row_count
                ),
                process.is_alive,
            )
            if kill % 2:
                wait_until(is_saving, process.is_alive)
            time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_saves += kill % 4 > 0 and is_saving()
    steps = count_metric_rows(run) + 5
    print(f"{during_saves} kills cut a save short; the last was at step {steps - 5}")
    assert during_saves

    for workdir in (run, reference_run):
        (process := start(workdir, steps, every=steps)).join(TIMEOUT_SECONDS)
        assert process.exitcode == 0
    assert tiny.read_losses(run) == tiny.read_losses(reference_run)
    np.testing.assert_array_equal(
        *(toy.read_kernel(workdir / "model") for workdir in (run, reference_run))
    )


@pytest.mark.slow
def test_synthetic_training_imports_neither_tfds_nor_pyav(tmp_path):
    script = (
        "import sys; from cavia_jax.cli import main; main(sys.argv[1:]);"
        "assert not {'av', 'tensorflow_datasets'} & sys.modules.keys()"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "train",
        *make_train_flags(tiny.__file__, tmp_path, {}),
    ]
    subprocess.run(command, check=True, timeout=TIMEOUT_SECONDS)


@pytest.mark.slow
def test_convert_build_train_and_generate_run_in_sequence(samples, tmp_path, monkeypatch):
    from tests import svd

    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (40, 30), "teal").save("room.jpg")
    overrides = (
        "size=16",
        "frames=3",
        "steps=2",
        "batch_size=8",
        "sampling.steps=2",
        "remat=false",
    )
    main(["convert", str(svd.get_diffusers_directory())])
    main(["data", "build", "re10k", str(samples / "re10k"), "--out", "data/re10k", "--workers=1"])
    main(["train", "--config=re10k", *(f"--config.{setting}" for setting in overrides)])
    cameras = ["--camera", "orbit-left", "--camera", "dolly-in"]
    main(["generate", "room.jpg", "--model", "runs/re10k", *cameras, "--out", "out"])
    assert len(list(Path("out/frames").glob("view_*/*.png"))) == 2 * 3
    assert Path("runs/re10k/samples/2/0/view_1.mp4").exists()
    models = ("models/svd", "runs/re10k/model")
    before, after = (tiny.read_tensors(ModelFolder.open(directory)) for directory in models)
    changed = {name.split("/")[0] for name in before if (before[name] != after[name]).any()}
    assert changed == {"unet"}
    assert after["unet/conv_rays/kernel"].any()
