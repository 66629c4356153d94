"""What a run takes from the model that it starts from."""

import dataclasses
import json

import numpy as np
import pytest

from cavia_jax import CaviaError
from cavia_jax.cameras.path import Unit
from cavia_jax.diffusion.sampling import SAMPLERS
from cavia_jax.models.config import Switches
from cavia_jax.multiview.config import CAVIA, SwitchOverrides
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.multiview.request import make_request
from cavia_jax.training import workdir
from cavia_jax.training.config import read_config
from cavia_jax.weights.finding import open_model
from tests.training import tiny

FIRST_STAGE = {
    "switches.cross_view": False,
    "switches.warp": True,
    "inpaints": True,
    "inputs": {"edges": 1},
    "sampling.sampler": "fast",
    "sampling.steps": 16,  # as many as 50 of the default sampler
    "sampling.noise_range": (40.0, 0.05),
}


@pytest.fixture(scope="module")
def first_stage(tmp_path_factory):
    return tiny.write_random_model(
        tmp_path_factory.mktemp("first"), tiny.make_config(FIRST_STAGE).model(None)
    )


def open_second_stage(init_from, keys=None):
    return MultiView.open(read_config("smoke", {"init_from": str(init_from), **(keys or {})}))


def test_second_stage_inherits_switches_inputs_and_sampling(first_stage):
    model = open_second_stage(first_stage.path).model.config
    assert model.switches == Switches(plucker=True, cross_frame=True, warp=True)
    assert (model.inpaints, model.inputs) == (True, (("edges", 1),))
    assert model.settings == dataclasses.replace(
        first_stage.config.settings, frames=4, size=(16, 16)
    )


def test_explicit_keys_override_inherited_values(first_stage):
    keys = {"switches.cross_view": "true", "switches.warp": "false", "inputs": {"edges": 0}}
    keys |= {"sampling.sampler": "default", "sampling.guidance": "2"}
    model = open_second_stage(first_stage.path, keys).model.config
    assert (model.switches, model.inpaints, model.inputs) == (CAVIA, False, ())
    settings = model.settings
    assert (settings.sampler, settings.guidance, settings.steps) == ("default", (2, 2), 50)


def test_plain_svd_gets_cavia_switches_and_default_sampling(first_stage, tmp_path):
    plain = dataclasses.replace(first_stage.config, switches=Switches(), inputs=(), inpaints=False)
    model = open_second_stage(tiny.write_random_model(tmp_path, plain).path).model.config
    assert (model.switches, model.settings.steps) == (CAVIA, 25)


def test_init_from_accepts_shipped_model():
    actual, shipped = open_second_stage("demo").model.config, open_model("demo").config
    assert (actual.unet, actual.settings.guidance) == (shipped.unet, (1, 1))


def test_inherited_switch_cannot_change_on_resume(first_stage, tmp_path):
    workdir.write_run_record(tmp_path, workdir.describe_run(open_second_stage(first_stage.path)))
    (tmp_path / "checkpoints/2").mkdir(parents=True)
    workdir.check_workdir(
        tmp_path, open_second_stage(first_stage.path, {"switches.cross_view": False})
    )
    with pytest.raises(CaviaError, match="cross_view=False, not True"):
        workdir.check_workdir(
            tmp_path, open_second_stage(first_stage.path, {"switches.cross_view": True})
        )


def test_every_switch_is_configurable_with_paper_default():
    assert vars(SwitchOverrides()).keys() == vars(CAVIA).keys()
    assert tiny.make_config().model(None).switches == CAVIA


def test_request_uses_model_sampler_unless_overridden():
    config = tiny.make_config({"sampling.sampler": "fast", "sampling.steps": 8}).model(None)
    default_request, override_request = (
        make_request(config, np.eye(8), sampler=name) for name in (None, "default")
    )
    assert (default_request.record["sampler"], default_request.plan.steps) == ("fast", 8)
    np.testing.assert_equal(default_request.plan.schedule, SAMPLERS["fast"].make_schedule(8))
    assert override_request.plan.steps == 25
    np.testing.assert_equal(override_request.plan.schedule, SAMPLERS["default"].make_schedule(25))
    with pytest.raises(CaviaError, match=r"sampling\.sampler must be default"):
        tiny.make_config({"sampling.sampler": "quick"})


@pytest.mark.parametrize(
    ("keys", "normalized"),
    [
        ({"sources": {"re10k": 1.0}}, True),
        ({"sources": {"re10k": 0.9, "synthetic-static": 0.1}}, True),
        ({"sources": {"re10k": 0.1, "synthetic-static": 0.9}}, False),
        ({"sources": {"re10k": 1.0}, "switches.warp": True}, False),
    ],
)
def test_model_unit_follows_its_sources(keys, normalized, tmp_path):
    assert tiny.write_random_model(
        tmp_path, tiny.make_config(keys).model(None)
    ).config.unit == Unit(normalized)


def test_model_without_unit_key_is_finished_with_default_unit(tmp_path):
    experiment = MultiView(tiny.make_config(sources={"re10k": 1.0}))
    file = tiny.write_random_model(tmp_path / "model", experiment.model.config).path / "model.json"
    manifest = json.loads(file.read_text()) | {"origin": {"step": experiment.config.steps}}
    del manifest["config"]["unit"]
    file.write_text(json.dumps(manifest))
    assert workdir.is_finished(tmp_path, experiment)
    assert open_model(file.parent).config.unit == Unit()
