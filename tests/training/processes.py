"""Runs `launch/train.py` as two processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 900


def make_train_flags(config, workdir, keys):
    settings = (f"--config.{key}={value}" for key, value in keys.items())
    return [f"--config={config}", *([f"--workdir={workdir}"] if workdir else []), *settings]


def find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def open_launcher(log_directory):
    """Yields a function that starts a pair, with two devices each. None outlives the block."""
    processes = []

    def launch(config, workdirs, keys, environments=({}, {})):
        address = find_free_address()
        env = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
        env["PYTHONPATH"] = str(ROOT)
        for index, (workdir, overrides) in enumerate(zip(workdirs, environments, strict=True)):
            cluster = [f"--coordinator={address}", "--processes=2", f"--process-id={index}"]
            command = [
                sys.executable,
                ROOT / "launch/train.py",
                *make_train_flags(config, workdir, keys),
            ]
            with (log := log_directory / f"log-{len(processes)}").open("w") as log_file:
                process = subprocess.Popen(
                    command + cluster, env=env | overrides, stdout=log_file, stderr=log_file
                )
            processes.append((process, log))
        return processes[-2:]

    try:
        yield launch
    finally:
        for process, _ in processes:
            process.kill()


def wait_for_exit(pair, expected_code=0):
    codes = [process.wait(TIMEOUT_SECONDS) for process, _ in pair]
    logs = [log.read_text() for _, log in pair]
    assert codes == [expected_code, expected_code], "\n".join(log[-3000:] for log in logs)
    return logs


def wait_until(condition, is_alive):
    while not condition():
        assert is_alive()
        time.sleep(0.01)
