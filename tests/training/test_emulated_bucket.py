"""Whole runs on gs://, through the real clients: the model, the data, the lock and checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from tests.training import emulator, toy
from tests.training.processes import wait_for_exit, wait_until
from tests.training.stores import build_small_store, corrupt_clip

CONFIG = Path(__file__).with_name("bucket_run.py")


@pytest.mark.slow
def test_two_processes_survive_kill_failed_requests_and_corrupt_clip(launch, tmp_path):
    root, weights = tmp_path / "root", [("net/kernel", 4 * np.eye(toy.WIDTH, dtype=np.float32))]
    toy.LinearFolder.write(root / "models/start", toy.Size(), weights, {})
    corrupt_clip(build_small_store(root / "data/rooms", clips=5).path, 3)

    with emulator.run_emulator() as bucket:
        bucket.upload(root)
        bucket.write_object("runs/calm/", b"")  # a folder, as the Cloud Console makes one
        env = [bucket.environment | {"CAVIA_ROOT": f"gs://{emulator.BUCKET}"}] * 2
        logs = wait_for_exit(launch(CONFIG, [f"gs://{emulator.BUCKET}/runs/calm"] * 2, {}, env))
        assert all("Skipping 'scene3'" in log for log in logs)

        bucket.failure_rate, previous_call_count = 1 / 20, bucket.calls.total()
        pair = launch(CONFIG, [None] * 2, {}, env)
        # The second checkpoint has been begun, so the first is whole.
        wait_until(
            lambda: bucket.list_objects("runs/bucket_run/checkpoints/6/"),
            lambda: pair[0][0].poll() is None,
        )
        for process, _ in pair:
            process.kill()
        wait_for_exit(pair, expected_code=-9)
        assert bucket.list_objects("runs/bucket_run/.lock")
        logs = wait_for_exit(launch(CONFIG, [None] * 2, {}, env))
        assert "Resuming from step 3." in logs[0]

        print(dict(bucket.failures), "failed of", bucket.calls.total() - previous_call_count)
        assert len(bucket.failures) >= 3  # each of the clients has met failures
        assert not bucket.unexpected_paths
        assert not bucket.list_objects("runs/bucket_run/.lock")
        saved = {name.split("/")[3] for name in bucket.list_objects("runs/bucket_run/checkpoints/")}
        assert saved == {"6", "9"}
        rows, weights = (
            [bucket.read(f"runs/{run}/{file}") for run in ("calm", "bucket_run")]
            for file in ("metrics.jsonl", "model/weights-000.safetensors")
        )
    reference_losses, interrupted_losses = (
        [json.loads(line)["loss"] for line in text.splitlines()] for text in rows
    )
    assert interrupted_losses == reference_losses
    np.testing.assert_equal(*map(load, weights))
    assert len(reference_losses) == 9
    assert reference_losses[0] > 10  # from the bucket's model: the toy's own weights give 1
