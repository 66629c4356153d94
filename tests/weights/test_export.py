"""Tests `cavia export`, and loading models from a mocked hub."""

import dataclasses
import json
import re
import runpy
import shutil

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLTemporalDecoder, UNetSpatioTemporalConditionModel
from huggingface_hub import ModelCard
from PIL import Image

from cavia_jax import CaviaError, Pipeline
from cavia_jax.cameras.path import Unit
from cavia_jax.cli import main
from cavia_jax.models.config import AutoencoderConfig, VideoSettings
from cavia_jax.multiview.config import CAVIA
from cavia_jax.multiview.experiment import MultiView
from cavia_jax.multiview.request import make_request
from cavia_jax.weights.finding import open_model
from cavia_jax.weights.folder import write_model
from cavia_jax.weights.importing import plan_conversion
from tests import svd
from tests.training import tiny
from tests.weights import golden_models as golden

SMALL_CONFIG = dataclasses.replace(
    svd.CONFIG,
    unet=dataclasses.replace(svd.CONFIG.unet, attention=(False, False)),
    autoencoder=AutoencoderConfig((32, 64), layers_per_block=1),
    clip=dataclasses.replace(svd.CONFIG.clip, layers=1, image_size=224, patch_size=28),
    switches=CAVIA,
    settings=VideoSettings(3, (16, 24), fps_id=9, cond_aug=0.1, steps=4, noise_range=(80.0, 0.01)),
    unit=Unit(normalized=True),
)
COMMIT = "c0ffee" * 6 + "abcd"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Returns a model with scaled-up attention, so that token grouping affects the frames."""
    unscaled = tiny.read_tensors(
        tiny.write_random_model(tmp_path_factory.mktemp("weak"), SMALL_CONFIG)
    )
    scaled = (
        (n, x * (5 if re.search("unet/.*/attention/.*kernel", n) else 1))
        for n, x in unscaled.items()
    )
    return write_model(tmp_path_factory.mktemp("model"), SMALL_CONFIG, scaled, {})


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("diffusers")
    main(["export", str(model.path), "--format=diffusers", f"--out={output_directory}"])
    return output_directory


def test_diffusers_export_generates_same_frames(model, exported):
    image = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    request = make_request(SMALL_CONFIG, image, ["orbit-left", "dolly-in+zoom-in"])
    image_noise = torch.randn(1, 3, 16, 24, generator=torch.Generator().manual_seed(5))
    vars(request)["image_noise"] = image_noise[0].permute(1, 2, 0).numpy()
    expected = Pipeline.load(model.path).run(request).frames.astype(int)

    script = exported / "cavia_diffusers.py"
    assert "cavia_jax" not in script.read_text()
    cls = runpy.run_path(str(script))["Cavia"]

    def get_max_difference(diffusers_model):
        frames = diffusers_model(
            Image.fromarray(image),
            [view.camera_to_world for view in request.cameras],
            [view.intrinsics for view in request.cameras],
            generator=torch.Generator().manual_seed(5),
            latents=torch.tensor(request.noise).permute(0, 1, 4, 2, 3),
        )
        return np.abs(frames - expected).max()

    print(f"differs by {(max_difference := get_max_difference(cls()))} grey levels")
    assert max_difference <= 1
    # Removing any one changes the frames.
    for part in (
        "_add_rays",
        "_attend_across_frames",
        "_attend_across_views",
    ):
        unpatched = lambda self, a, b, *c, **_: None if c else self.attend(a, b)  # noqa: E731
        assert get_max_difference(type("Without", (cls,), {part: unpatched})()) > 2, part


def test_diffusers_export_is_complete_and_round_trips(model, exported, tmp_path):
    for cls, part in (
        (UNetSpatioTemporalConditionModel, "unet"),
        (AutoencoderKLTemporalDecoder, "vae"),
    ):
        assert not any(cls.from_pretrained(exported / part, output_loading_info=True)[1].values())
    round_tripped, expected = (
        tiny.read_tensors(plan_conversion(str(exported)).write(tmp_path)),
        tiny.read_tensors(model),
    )
    np.testing.assert_equal(
        round_tripped | {"unet/conv_rays/kernel": 0}, expected | {"unet/conv_rays/kernel": 0}
    )


def test_model_card_example_runs(exported, monkeypatch):
    monkeypatch.syspath_prepend(exported)
    monkeypatch.chdir(exported)
    Image.radial_gradient("L").save("photo.jpg")
    program = re.search(r"```python(.*?)```", (exported / "README.md").read_text(), re.DOTALL)[1]
    exec(program, names := {})
    assert names["frames"].shape == (2, 3, 16, 24, 3)


@pytest.mark.parametrize(
    ("name", "reason"),
    [(lambda: "demo", "autoencoder"), (lambda: golden.get_cameractrl().path, "inputs")],
)
def test_diffusers_export_rejects_unsupported_model(name, reason, tmp_path):
    with pytest.raises(SystemExit, match=f"{reason}.*--format hub"):
        main(["export", str(name()), "--format=diffusers", f"--out={tmp_path}/out"])
    assert not list(tmp_path.iterdir())


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    """Mocks a hub that has only someone/small, and returns the list of downloaded files."""
    main(["export", str(model.path), "--format=hub", f"--out={tmp_path}/repository"])
    fetched, snapshot = [], tmp_path / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)

    def download(repository, revision, allow_patterns):
        if repository != "someone/small" or revision not in (None, COMMIT):
            raise OSError("404 Client Error.\nRepository Not Found")
        for name in allow_patterns:
            fetched.append(name)
            shutil.copy(tmp_path / "repository" / name, snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    return fetched


def test_hub_model_round_trips_and_downloads_weights_lazily(hub, model, tmp_path):
    stored = open_model("hf://someone/small")
    assert (stored.config, stored.config.unit, hub) == (
        SMALL_CONFIG,
        SMALL_CONFIG.unit,
        ["model.json"],
    )
    np.testing.assert_equal(tiny.read_tensors(stored), tiny.read_tensors(model))
    pinned = f"hf://someone/small@{COMMIT}"
    assert Pipeline.load("hf://someone/small").origin["path"] == pinned
    assert (
        MultiView.open(tiny.make_config(init_from="hf://someone/small")).config.init_from == pinned
    )

    card = ModelCard.load(tmp_path / "repository/README.md")
    assert (card.data.library_name, card.data.license) == ("cavia_jax", "other")
    assert "3 frames a view, at 16×24" in card.text


@pytest.mark.parametrize(
    ("name", "message"),
    [("hf://someone/else", r"404 Client Error\.\)"), ("hf://small", "OWNER/NAME")],
)
def test_unknown_or_malformed_hub_name_is_rejected(hub, name, message):
    with pytest.raises(CaviaError, match=message):
        Pipeline.load(name)


def test_manifest_with_external_shard_path_is_rejected(hub, model, tmp_path):
    file = tmp_path / "repository/model.json"
    shards = [str(model.path / model.shards[0])]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"shards": shards}))
    with pytest.raises(CaviaError, match="files beside it"):
        Pipeline.load("hf://someone/small")
