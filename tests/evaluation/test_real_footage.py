"""Runs the protocols and the tutorial as commands, on real clips."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from cavia_jax.cli import main
from cavia_jax.io import media
from tests.training.processes import ROOT, TIMEOUT_SECONDS, find_free_address, wait_until

pytestmark = pytest.mark.slow
SMALL_OPTIONS = (
    "--model photo demo --size 64 --frames 4 --stride 2 --steps 2 --count 4 --matcher sift"
)


def start_command(arguments, directory, **environment):
    base_environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, "-m", "cavia_jax.cli", *arguments.split()]
    return subprocess.Popen(command, cwd=directory, env=base_environment | environment)


def start_evaluation(directory, table, report_name, extra_arguments="", **environment):
    arguments = (
        f"evaluate --protocol {table} {SMALL_OPTIONS} --data re10k --weights . "
        f"--out {report_name}.json {extra_arguments}"
    )
    return start_command(arguments, directory, **environment)


def read_report_rows(report):
    return json.loads(report.read_text())["rows"]


@pytest.fixture(scope="module")
def directory(samples, tmp_path_factory):
    directory = tmp_path_factory.mktemp("real")
    options = ["--out", str(directory / "re10k"), "--test-fraction=1", "--workers=1"]
    main(["data", "build", "re10k", str(samples / "re10k"), *options])
    return directory


@pytest.mark.parametrize("table", ["table1", "table2", "table3"])
def test_killed_protocol_resumes_and_scores_models_and_baselines(directory, table):
    first, results_directory = (
        start_evaluation(directory, table, table),
        directory / f"{table}.work" / "results",
    )
    wait_until(lambda: any(results_directory.glob("[!.]*/run.json")), lambda: first.poll() is None)
    first.kill()
    first.wait()
    mtimes = {file: file.stat().st_mtime_ns for file in results_directory.glob("[!.]*/run.json")}
    assert not (directory / f"{table}.json").exists()

    assert start_evaluation(directory, table, table).wait(TIMEOUT_SECONDS) == 0
    assert mtimes == {file: file.stat().st_mtime_ns for file in mtimes}
    photo, demo, repeated, warped, real = (
        row["psnr"] for row in read_report_rows(directory / f"{table}.json")
    )
    assert real > 50 > photo > demo + 1  # the demo model was not trained on photos
    assert abs(photo - warped) < 1 < real - repeated
    assert "Paper: Cavia" in (directory / f"{table}.table.md").read_text()


def test_multi_device_and_multi_host_scores_match_single_device(directory):
    assert start_evaluation(directory, "table1", "one").wait(TIMEOUT_SECONDS) == 0
    assert (
        start_evaluation(directory, "table1", "four", JAX_NUM_CPU_DEVICES="4").wait(TIMEOUT_SECONDS)
        == 0
    )
    address = find_free_address()
    cluster = f"--coordinator={address} --processes=2 --process-id="
    hosts = [
        start_evaluation(
            directory, "table1", "two", f"{cluster}{i}", JAX_COORDINATOR_BIND_ADDRESS=address
        )
        for i in range(2)
    ]
    assert [host.wait(TIMEOUT_SECONDS) for host in hosts] == [0, 0]
    one, *others = (
        [
            [row[key] for key in ("psnr", "ssim", "detail")]
            for row in read_report_rows(directory / f"{n}.json")
        ]
        for n in ("one", "four", "two")
    )
    np.testing.assert_allclose(others, [one, one], atol=1e-3)


def test_tutorial_commands_run_unchanged(samples, tmp_path):
    [video] = (samples / "re10k_full_clip").glob("*.mp4")
    frames = np.stack([image for _, image in media.read_video(video)])
    media.write_video(tmp_path / "holiday.mp4", frames[:, 64:-64], 30)  # without its watermark
    commands = re.findall(r"^cavia (.*)", (ROOT / "docs/footage.md").read_text(), re.MULTILINE)
    for arguments in commands[:4]:
        assert start_command(arguments, tmp_path).wait(TIMEOUT_SECONDS) == 0
    table = (tmp_path / "out/footage.table.md").read_text()
    print(table, (tmp_path / "out/both.table.md").read_text())
    assert re.search(r"In PSNR, runs/footage beats the first frame repeated .* warped image", table)
    gains = read_report_rows(tmp_path / "out/footage.json")[0]["psnr_gains"]
    assert gains["first_frame"]["value"] > 5  # docs/measurements/quality.md has 7.7 and -0.1
    assert gains["warp"]["value"] > -0.5
