"""Tests what `curate` and `render` share: failure isolation, resuming, Beam and the report."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from cavia_jax.curation.videos.footage import FootageRecipe, Video
from cavia_jax.data.builder import make_beam_runner, make_local_runner
from cavia_jax.data.builder.splits import assign_nonempty_splits
from cavia_jax.data.clip import Scene
from cavia_jax.data.store import Store
from cavia_jax.errors import CaviaError
from tests.conftest import ROOT
from tests.curation.inputs import make_scripted_dataset
from tests.curation.shapes import read_report
from tests.data.footage import read_frame_indices


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid_file):
    status = Path(f"/proc/{pid_file.read_text()}/stat")
    try:
        return ") Z " in status.read_text()
    except OSError:
        return True


def test_error_crash_or_hang_affects_only_its_input(tmp_path):
    sources = ["raise", "drop-drop", "crash", "drop-keep-keep-raise", "hang"]
    summary, store = make_scripted_dataset(tmp_path, sources, timeout=4, max_failures=1)
    rows = read_report(tmp_path / "set")
    assert [(row["kept"], row["reasons"], row.get("error")) for row in rows.values()] == [
        (False, ["error"], "ValueError: bad bytes"),
        (False, ["text"], None),
        (False, ["error"], "Its process died with status -9."),
        (True, [], "ValueError: bad bytes"),
        (False, ["timeout"], "There was no result within 4 s."),
    ]
    wait_until(lambda: has_ended(tmp_path / "pid"))
    names = [candidate.get("clip") for candidate in rows[sources[3]]["measurements"]]
    assert names == [None, *(clip.name for clip in store.index["train"])]
    assert read_frame_indices(store.records("train")[1].image(2)) == 2
    assert [summary[key] for key in ("inputs", "kept", "failed", "candidates")] == [5, 1, 4, 5]
    assert {"filter": "text", "dropped": 3, "left": 2} in summary["funnel"]
    assert summary["not_run"] == [{"filter": "text", "why": "why", "inputs": 1}]


def test_killed_run_leaves_no_process_and_resumes(tmp_path):
    sources = ["keep", "keep-raise", "keep-hang", "keep-drop"]
    code = (
        "from tests.curation.inputs import make_scripted_dataset\n"
        f"make_scripted_dataset({str(tmp_path)!r}, {sources})"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT) as process:
        try:
            wait_until((tmp_path / "pid").exists)
            with pytest.raises(CaviaError, match="in use by another process"):
                make_scripted_dataset(tmp_path, sources)
        finally:
            process.kill()
    wait_until(lambda: has_ended(tmp_path / "pid"))
    with pytest.raises(CaviaError, match="has not finished"):
        Store.open(tmp_path / "set")

    (tmp_path / "mended").touch()
    (tmp_path / "examined").unlink()
    _, store = make_scripted_dataset(tmp_path, sources)
    assert [clip.name for clip in store.index["train"]] == sources
    examined = (tmp_path / "examined").read_text().split()
    assert examined == [
        *("keep-raise:0", "keep-raise:1"),  # what failed is tried afresh
        *("keep-hang:1", "keep-drop:0", "keep-drop:1"),
    ]
    with pytest.raises(CaviaError, match="already exists"):
        make_scripted_dataset(tmp_path, sources)


def test_failed_run_gives_hint_and_can_be_repeated(tmp_path):
    with pytest.raises(CaviaError, match=r"1 of 1 inputs failed.*raise: ValueError: bad bytes"):
        make_scripted_dataset(tmp_path, ["raise"])
    with pytest.raises(CaviaError, match=r"text dropped 2 of 2.*\n.*--skip text"):
        make_scripted_dataset(tmp_path, ["drop-drop"])
    assert read_report(tmp_path / "set")["drop-drop"]["reasons"] == ["text"]
    mostly_failing = ["keep", "keep-keep", "raise", "raise-1", "raise-2"]
    (tmp_path / "keep").write_text("a video")
    with pytest.raises(CaviaError, match=r"3 of 5 inputs failed.*\n.*--max-failures 1"):
        make_scripted_dataset(tmp_path, mostly_failing)
    with pytest.raises(CaviaError, match="has not finished"):
        Store.open(tmp_path / "set")

    (tmp_path / "keep").write_text("another video")
    (tmp_path / "examined").unlink()
    _, store = make_scripted_dataset(tmp_path, mostly_failing[:3])
    assert (tmp_path / "examined").read_text().split() == ["keep:0", "raise:0"]
    assert len(store.index["train"]) == 3
    assert not (tmp_path / "set/unfinished").exists()


def test_copy_of_input_is_stored_once(tmp_path):
    sources = ["keep-keep-drop", "keep-keep", "keep"]
    for source in sources[:2]:
        (tmp_path / source).write_text("one video")
    summary, store = make_scripted_dataset(tmp_path, sources)
    assert [clip.name for clip in store.index["train"]] == ["keep-keep", "keep-keep#1", "keep"]
    assert read_report(tmp_path / "set")[sources[0]]["duplicate_of"] == "keep-keep"
    assert summary["funnel"][-1] == {"filter": "duplicate", "dropped": 2, "left": 3}


def test_single_video_is_divided_among_tasks_and_split_with_gap(tmp_path):
    source, examined_after_task = "keep-drop-keep-keep-keep", []

    def runner(tasks):
        for task in tasks:
            task()
            examined_after_task.append(
                [line[-1] for line in (tmp_path / "examined").read_text().split()]
            )

    _, store = make_scripted_dataset(
        tmp_path, [source], runner, test_fraction=0.01, workers_per_input=2
    )
    assert examined_after_task[:3] == [[*"024"], [*"02413"], [*"02413"]]
    names = {
        split: [c.name.removeprefix(source) for c in store.index[split]] for split in store.index
    }
    assert names == {"train": ["", "#2"], "test": ["#4"]}
    assert "gap" in json.loads((tmp_path / "set/skipped.jsonl").read_text())["reason"]


@pytest.mark.parametrize("sizes", [(1, 1), (30, 2), (2, 30), (4, 4, 4), (1,) * 500])
def test_small_set_holds_out_a_whole_group(sizes):
    scenes = [Scene(f"{v}#{n}", list, group=str(v)) for v, k in enumerate(sizes) for n in range(k)]
    split = assign_nonempty_splits(scenes, 0.01)
    train, test = ([s.group for s in split if s.split == name] for name in ("train", "test"))
    assert len(train) >= len(test) > 0
    assert not {*train} & {*test}


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("a_B-cdefg12_00:01:02.300_00:01:09.000", "a_B-cdefg12"),
        ("a_B-cdefg12_00_01_02_300_00_01_09_000", "a_B-cdefg12"),
        ("a_B-cdefg12_000102300_000109000", "a_B-cdefg12"),
        ("a_B-cdefg12_62.3_69", "a_B-cdefg12"),
        ("a_B-cdefg12_13_0to241", "a_B-cdefg12"),
        ("VID_20270101_120000", "VID_20270101_120000"),
        ("IMG_0042", "IMG_0042"),
    ],
)
def test_clips_cut_from_one_video_are_one_group(name, group):
    assert Video(name, Path(f"{name}.mp4"), FootageRecipe()).group == group


@pytest.mark.parametrize("runner_name", ["beam", pytest.param("processes", marks=pytest.mark.slow)])
def test_beam_and_process_runners_build_same_store(tmp_path, runner_name):
    if runner_name == "beam":
        pytest.importorskip("apache_beam")
    runner = make_beam_runner("FnApiRunner") if runner_name == "beam" else make_local_runner(2)
    _, store = make_scripted_dataset(tmp_path, ["keep", "drop-keep", "crash"], runner)
    assert [clip.name for clip in store.index["train"]] == ["keep", "drop-keep#1"]
    assert read_report(tmp_path / "set")["crash"]["reasons"] == ["error"]
