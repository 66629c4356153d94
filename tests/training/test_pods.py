"""Starting on a pod. JAX's search for the cluster is always a mock."""

import json
import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

from cavia_jax.cli import main
from cavia_jax.training import loop
from cavia_jax.training.config import read_config
from tests.training import tiny
from tests.training.processes import ROOT, TIMEOUT_SECONDS
from tests.training.stores import build_small_store

GKE = {"TPU_WORKER_HOSTNAMES": ",".join(f"worker-{n}.invalid" for n in range(64))}
TPU_VM = {"TPU_ML_PLATFORM": "JAX"}
MANUAL_FLAGS = ["--coordinator=127.0.0.1:1234", "--processes=2", "--process-id=1"]


@pytest.fixture(autouse=True)
def initialize(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := mock.Mock())
    for name in ("TPU_SKIP_MDS_QUERY", "TPU_ML_PLATFORM", "MEGASCALE_NUM_SLICES"):
        monkeypatch.delenv(name, raising=False)
    return initialize


@pytest.mark.parametrize(
    ("environment", "flags", "calls"),
    [
        ({}, [], []),
        ({}, ["--distributed"], [mock.call()]),
        (GKE, [], [mock.call()]),
        (GKE, ["--no-distributed"], []),
        (TPU_VM, [], [mock.call()]),
        (TPU_VM | {"TPU_SKIP_MDS_QUERY": "1"}, [], []),
        (TPU_VM | {"TPU_WORKER_HOSTNAMES": "localhost"}, [], []),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "MEGASCALE_NUM_SLICES": "2"}, [], [mock.call()]),
        (
            GKE,
            MANUAL_FLAGS,
            [mock.call("127.0.0.1:1234", 2, 1, cluster_detection_method="deactivate")],
        ),
    ],
)
def test_cluster_detection_runs_only_on_pod_or_on_request(environment, flags, calls, initialize):
    with mock.patch.dict(os.environ, environment), mock.patch.object(loop, "train"):
        main(["train", "--config=smoke", *flags])
    assert initialize.mock_calls == calls


@pytest.mark.parametrize(
    "flags",
    [
        ["--distributed"],
        ["--processes=2"],
        ["--coordinator=127.0.0.1", "--processes=2", "--process-id=0"],
        ["--coordinator=127.0.0.1:1234", "--processes=2", "--process-id=2"],
    ],
)
def test_cluster_error_names_flags(flags, initialize):
    initialize.side_effect = ValueError("none.")
    with pytest.raises(SystemExit, match="--coordinator"):
        main(["train", "--config=smoke", *flags])


def test_barrier_timeout_exits_with_retry_code(initialize):
    initialize.side_effect = jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED: Barrier timed out.")
    with pytest.raises(SystemExit, match="42"):
        main(["train", "--config=smoke", "--distributed"])


@pytest.mark.parametrize(
    "message",
    [
        "UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats)",
        "UNKNOWN: Gloo all-reduce failed: Read error: Connection reset by peer",
        "INTERNAL: NCCL operation ncclGroupEnd() failed: remote process exited",
        "INTERNAL: Core halted unexpectedly: Accelerator device halted prematurely",
    ],
)
def test_lost_device_or_host_exits_with_retry_code(message):
    train = mock.Mock(side_effect=jax.errors.JaxRuntimeError(message))
    with mock.patch.object(loop, "train", train), pytest.raises(SystemExit, match="42"):
        main(["train", "--config=smoke", "--distributed"])


@pytest.mark.parametrize(
    "error",
    [
        jax.errors.JaxRuntimeError("INTERNAL: Mosaic failed to compile TPU kernel: Bad layout"),
        jax.errors.JaxRuntimeError("INVALID_ARGUMENT: Invalid sharding for instruction"),
        NotImplementedError("Unimplemented primitive in Pallas TPU lowering: erf"),
        RuntimeError("Array has been deleted."),
    ],
)
def test_program_error_is_not_retried(error):
    with mock.patch.object(loop, "train", side_effect=error), pytest.raises(type(error)):
        main(["train", "--config=smoke", "--distributed"])


LAUNCH = """
import runpy, sys
from unittest import mock
with mock.patch("jax.distributed.initialize") as initialize:
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
initialize.assert_called_once_with()
"""


@pytest.mark.slow
def test_dynamic_recipe_trains_128_samples_on_256_devices(tmp_path):
    """One process stands in for the 64 hosts. Only the sizes are smaller than the recipe's."""
    kinds = {"objaverse-dynamic": "dynamic", "monocular": "monocular"}
    for name in read_config("dynamic").sources:
        build_small_store(tmp_path / "data" / name, kinds.get(name, "static"))
    # Narrow, since saving 256 shards of a tensor is slow.
    model_config = tiny.make_config({"unet.widths": (8,)}).model(None)
    tiny.write_random_model(tmp_path / "runs/static/model", model_config)
    overrides = {"size": 4, "frames": 2, "steps": 2, "log_every": 1, "remat": False}
    overrides |= {"validation.every": 0, "validation.videos_every": 0}
    command = ["launch/train.py", "--config=configs/dynamic.py"]
    command += [f"--config.{key}={value}" for key, value in overrides.items()]
    env = GKE | {"CAVIA_ROOT": str(tmp_path), "JAX_NUM_CPU_DEVICES": "256", "TPU_WORKER_ID": "0"}
    process = subprocess.run(
        [sys.executable, "-c", LAUNCH, *command],
        cwd=ROOT,
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    for views in (1, 2):
        mesh = {"data": 4, "fsdp": 32, "view": 2, "spatial": 1}
        assert f"128 × {views} views on {mesh}" in process.stderr
    assert process.stderr.count("Sharded gradients are within") == 2
    run = tmp_path / "runs/dynamic"
    assert json.loads((run / "model/model.json").read_text())["origin"]["step"] == 2
    assert np.isfinite(tiny.read_losses(run)).sum() == 2
