"""`cavia plan --compile`, with CPU devices in place of libtpu's."""

import os
import sys
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from cavia_jax.cli import main
from cavia_jax.training import compile_check, hardware, plan
from tests.training import tiny, toy


@pytest.fixture
def get_topology(monkeypatch):
    stand_in = mock.Mock(return_value=topologies.TopologyDescription(jax.devices()))
    monkeypatch.setattr(topologies, "get_topology_desc", stand_in)
    monkeypatch.setattr(compile_check, "require_extra", lambda *_: None)
    return stand_in


@pytest.mark.parametrize(
    ("name", "topology", "wrap"),
    [
        ("v4-8", "v4:2x2x1", (False, False, False)),
        ("v5p-64", "v5:2x4x4", (False, False, False)),
        ("v5p-256", "v5:4x4x8", (True, True, True)),
        ("v5e-128", "v5e:8x16", (False, True, False)),
        ("v6e-256", "v6e:16x16", (True, True, False)),
        ("tpu7x-16", "tpu7x:2x2x2", (False, False, False)),
    ],
)
def test_hardware_name_gives_published_topology(name, topology, wrap):
    actual = compile_check.describe_topology(*hardware.parse_hardware_name(name))
    assert (actual["topology_name"], actual["wrap"]) == (topology, wrap)


@pytest.mark.parametrize(
    ("name", "message"),
    [("h100-8", "Only a TPU"), ("v5p-384", "not 192"), ("v5e-8", r'pip install ".\[tpu\]"')],
)
def test_impossible_compilation_is_refused_before_tracing(name, message, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    with pytest.raises(SystemExit, match=message):
        main(["plan", "--config=static", f"--hardware={name}", "--compile"])
    assert not capsys.readouterr().out


def test_compiler_error_is_reported_in_one_line(get_topology, monkeypatch):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Used 17G of 16G hbm.\nAllocations:")
    monkeypatch.setattr(jax.stages.Lowered, "compile", mock.Mock(side_effect=error))
    with pytest.raises(SystemExit, match=r"does not compile: RESOURCE_EXHAUSTED.* hbm\.$"):
        main(["plan", f"--config={toy.__file__}", "--hardware=v5e-8", "--compile"])


@pytest.mark.slow
def test_compiled_step_holds_planned_shards(get_topology, monkeypatch, capsys):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    monkeypatch.setattr(hardware, "GIB", 1)  # prints bytes
    get_compiled_memory = mock.Mock(wraps=plan.get_compiled_memory)
    monkeypatch.setattr(plan, "get_compiled_memory", get_compiled_memory)
    main(["plan", f"--config={tiny.__file__}", "--hardware=v5e-8", "--compile"])
    assert os.environ["TPU_SKIP_MDS_QUERY"] == "1"
    assert get_topology.call_args.kwargs["topology_name"] == "v5e:2x4"
    assert "all-gather" in get_compiled_memory.call_args.args[0].as_text()
    rows = [line for line in capsys.readouterr().out.splitlines() if " GiB" in line]
    sizes = {row[:28].strip(): float(row[28:].split()[0]) for row in rows}
    argument_names = ("trained weights", "optimiser", "EMA", "frozen weights", "batch")
    expected = sum(sizes[name] for name in argument_names)
    assert sizes["state, weights and batch"] == pytest.approx(expected, rel=0.01)
    assert sizes["temporary"] > 0
