from dataclasses import dataclass

import jax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from cavia_jax import sharding
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import ModelConfig
from cavia_jax.models.model import Model
from cavia_jax.sharding import MeshConfig


@pytest.mark.parametrize(
    ("config", "devices", "slices", "shape"),
    [
        (MeshConfig(), 1, 1, (1, 1, 1, 1)),
        (MeshConfig(), 6, 1, (3, 2, 1, 1)),
        (MeshConfig(), 64, 1, (1, 64, 1, 1)),
        (MeshConfig(), 32, 4, (4, 8, 1, 1)),
        (MeshConfig(view=2), 256, 1, (4, 32, 2, 1)),
        (MeshConfig(fsdp=2, view=2), 8, 1, (2, 2, 2, 1)),
        (MeshConfig(spatial=4), 256, 1, (4, 16, 1, 4)),
    ],
)
def test_mesh_shape_follows_config_and_devices(config, devices, slices, shape):
    assert config.shape(devices, slices) == shape


@pytest.mark.parametrize(
    "keys", [{"fsdp": 3}, {"view": 16}, {"spatial": 3}, {"view": -1}, {"fsdp": -1}, {"spatial": -1}]
)
def test_impossible_mesh_is_refused(keys):
    with pytest.raises(CaviaError, match="mesh"):
        sharding.make_mesh(MeshConfig(**keys))


@pytest.mark.parametrize(
    ("config", "samples", "views", "devices", "shape"),
    [
        (MeshConfig(), 128, 2, 256, (4, 32, 2, 1)),
        (MeshConfig(), 128, 2, 128, (2, 64, 1, 1)),
        (MeshConfig(), 128, 4, 256, (4, 32, 2, 1)),
        (MeshConfig(), 2, 4, 8, (1, 2, 4, 1)),
        (MeshConfig(view=2), 128, 2, 8, (1, 4, 2, 1)),
        (MeshConfig(), 32, 2, 256, (4, 8, 2, 4)),
        (MeshConfig(), 1, 1, 8, (1, 1, 1, 8)),
        (MeshConfig(view=1), 2, 2, 8, (1, 2, 1, 4)),
        (MeshConfig(spatial=2), 2, 2, 8, (1, 2, 2, 2)),
        (MeshConfig(), 1, 2, 6, (3, 2, 1, 1)),  # 3 does not divide the width
    ],
)
def test_samples_are_sharded_only_as_batch_requires(config, samples, views, devices, shape):
    assert config.resolve_for_batch(samples, views, devices, 32).shape(devices) == shape


def test_sample_must_fit_inside_one_slice():
    with pytest.raises(CaviaError, match="inside one of 2 slices"):
        MeshConfig(view=2, spatial=8).shape(16, 2)


@dataclass(frozen=True)
class SlicedDevice:
    id: int
    slice_index: int
    device_kind: str = "gpu"
    platform: str = "gpu"


@pytest.mark.parametrize(("fsdp", "slices_per_group"), [(0, 1), (4, 2)])
def test_data_axis_crosses_slices_before_other_axes(fsdp, slices_per_group, monkeypatch):
    monkeypatch.setattr(sharding, "Mesh", lambda grid, *_: grid)
    devices = [SlicedDevice(index, index % 4) for index in range(16)]
    grid = sharding.make_mesh(MeshConfig(fsdp, view=2), devices)
    assert set(grid.flat) == set(devices)
    assert {len({device.slice_index for device in group.flat}) for group in grid} == {
        slices_per_group
    }
    assert all(first.slice_index == second.slice_index for first, second in grid.reshape(-1, 2))


def test_view_axis_shards_batch_of_single_views():
    mesh = sharding.make_abstract_mesh((2, 2, 2))
    assert sharding.get_batch_spec((8, 2, 14), mesh) == P(("data", "fsdp"), "view")
    assert sharding.get_batch_spec((8, 1, 14), mesh) == P(("data", "fsdp", "view"))


@pytest.mark.parametrize(
    ("samples", "views", "width", "expected"),
    [
        (2, 2, 16, (1, 1, 4)),
        (4, 1, 16, (1, 1, 4)),
        (2, 1, 16, (1, 1, 2)),
        (2, 1, 12, (1, 1, 12)),
        (2, 2, 6, (1, 1, 6)),
    ],
)
def test_width_takes_all_unused_axes_or_none(samples, views, width, expected):
    mesh, shape = sharding.make_abstract_mesh((1, 2, 2, 4)), (samples, views, width, 3)
    spec = sharding.get_activation_spec(shape, mesh)
    assert NamedSharding(mesh, spec).shard_shape(shape) == (*expected, 3)


@pytest.mark.parametrize(("chips", "view"), [(8, 1), (64, 1), (128, 1), (256, 1), (256, 2)])
def test_svd_weights_shard_evenly_on_pod(chips, view):
    unet = Model.get_param_shapes(ModelConfig())["unet"]
    mesh = sharding.make_abstract_mesh(MeshConfig(view=view).shape(chips))
    total_bytes = sum(4 * leaf.size for leaf in jax.tree.leaves(unet))
    per_device_bytes = sharding.count_bytes_per_device(sharding.with_weight_shardings(unet, mesh))
    assert 1 <= per_device_bytes / (total_bytes / min(chips, 64)) < 1.05
