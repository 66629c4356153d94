"""The digests that a model folder stores."""

import dataclasses

import pytest

from cavia_jax.io.fingerprint import is_same_content
from cavia_jax.keyframes.model import KeyframeFolder
from cavia_jax.weights.finding import open_start
from cavia_jax.weights.folder import ModelFolder, write_model
from tests.training import tiny


@pytest.mark.parametrize(
    ("name", "kind"), [("photo", ModelFolder), ("demo", ModelFolder), ("demo", KeyframeFolder)]
)
def test_shipped_digests_match_weights(name, kind):
    model = open_start(name, kind)
    assert model.digests == dataclasses.replace(model, digests=None).fingerprint


def test_changed_value_changes_digest_of_its_network(pretrained_model, tmp_path):
    tensors = tiny.read_tensors(pretrained_model)
    for index, name in enumerate(sorted(tensors)[::25]):
        changed = tensors | {name: tensors[name].copy()}
        changed[name].flat[-1] += 1e-3
        model = write_model(tmp_path / str(index), pretrained_model.config, changed.items(), {})
        assert model.fingerprint["unet"] != pretrained_model.fingerprint["unet"], name


def test_model_without_digests_matches_its_rewritten_copy(pretrained_model):
    earlier_fingerprint = dataclasses.replace(pretrained_model, digests=None).fingerprint
    assert earlier_fingerprint.keys() == {"sample"}
    assert is_same_content(earlier_fingerprint["sample"], pretrained_model.fingerprint)
