"""Which weights a workdir stands for."""

import pytest

from cavia_jax import CaviaError
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.training import workdir
from cavia_jax.weights.finding import open_model, open_start
from cavia_jax.weights.folder import write_model
from tests.training import tiny


def test_init_from_refuses_model_older_than_checkpoint(tmp_path):
    config, run = tiny.make_config(), tmp_path / "run"
    model = tiny.write_random_model(tmp_path / "start", config.model(None))
    write_model(run / "model", model.config, tiny.read_tensors(model).items(), {"step": 6})
    workdir.write_run_record(run, workdir.describe_run(MultiView(config)))
    (run / "checkpoints/6").mkdir(parents=True)
    assert open_start(str(run)).path == run / "model"

    (run / "checkpoints/43").mkdir()
    with pytest.raises(CaviaError, match="trained on to step 43"):
        open_start(str(run))
    assert open_start(str(run / "model")).path == run / "model"


def test_run_record_without_kind_is_cavia(tmp_path):
    config = tiny.make_config()
    run = workdir.describe_run(MultiView(config))
    workdir.write_run_record(tmp_path, {key: value for key, value in run.items() if key != "kind"})
    (tmp_path / "checkpoints/2").mkdir(parents=True)
    workdir.check_workdir(tmp_path, MultiView(config))
    assert open_model(tmp_path).config == config.model(None)
