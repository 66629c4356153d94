import json

import pytest

from cavia_jax.cli import main
from cavia_jax.evaluation.ablation.variants import VARIANTS
from cavia_jax.weights.folder import ModelFolder
from tests.training import tiny

SMALL_OPTIONS = [f"--config={tiny.__file__}", "--config.frames=3", "--config.steps=2", "--scenes=2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=re10k"], "synthetic scenes alone"),
        (["--config.views=1"], "views of 2 or more"),
        (["--config.switches.plucker=false"], "themselves"),
        (["--scenes=1"], "from 2 to"),
    ],
)
def test_invalid_study_is_rejected_before_training(tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["ablate", "--out", str(tmp_path / "out"), *arguments])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_variants_share_config_and_rerun_backs_up_report(tmp_path, capsys):
    main(["ablate", "--out", str(tmp_path), *SMALL_OPTIONS])
    printed, first = capsys.readouterr().out, (tmp_path / "report.json").read_text()
    configs = []
    for name, variant in VARIANTS.items():
        assert ModelFolder.open(tmp_path / name / "model").config.switches == variant.switches
        configs.append(json.loads((tmp_path / name / "config.json").read_text())["config"])
        del configs[-1]["switches"]
        psnr = json.loads(first)["scores"][name]["psnr"]
        assert f"| {variant.label} | {psnr['value']:.1f} (" in printed
    assert configs == configs[:1] * 5

    main(["ablate", "--out", str(tmp_path), *SMALL_OPTIONS, "--scenes=3"])
    assert (tmp_path / "report.json.earlier").read_text() == first
    assert json.loads((tmp_path / "report.json").read_text())["scenes"] == 3
