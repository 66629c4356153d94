"""The mesh, and the sharding of every array on it.

| Array | Sharding |
|---|---|
| Weights, optimiser state, EMA | the largest axis that divides, over `fsdp`, `view` and `spatial` |
| Weights while a step uses them | replicated, in the compute dtype |
| Batches | samples over `data` and `fsdp`; views over `view` |
| Batches with one view | samples over all three of those, if that divides |
| Activations | as batches; the width over `spatial`, and over `view` if that is still unused |
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from cavia_jax.errors import CaviaError

AXES = ("data", "fsdp", "view", "spatial")
SAMPLE_AXES = ("data", "fsdp")
_BATCH_AXES = (*SAMPLE_AXES, "view")
WEIGHT_AXES = ("fsdp", "view", "spatial")
# SVD's widths are multiples of 320, which 64 divides and 128 does not. A wider split would
# leave whole layers replicated, and a chip would hold more, not less.
MAX_WEIGHT_SHARDS = 64
# Below this many elements, gathering a weight costs more than a copy per device.
MIN_SHARDED_ELEMENTS = 2**12

AnyMesh = Mesh | AbstractMesh

# The index of the axis that holds the width, in the layers being traced. None shards no width.
_layer_width_axis: ContextVar[int | None] = ContextVar("layer_width_axis", default=None)


@dataclass(frozen=True)
class MeshConfig:
    """The number of devices along the FSDP, view and spatial axes. The data axis takes the rest.

    Args:
        fsdp: shards the weights and the samples. 0 takes as many devices as stay inside a slice
            and shard every weight evenly.
        view: shards the views of each sample, and the weights. 0 takes one, or in training as many
            as the batch needs to use every device.
        spatial: shards the width of each frame, and the weights. 0 takes one, or in training as
            many as the batch still needs once its views are sharded.

    Raises:
        CaviaError: if any is negative.
    """

    fsdp: int = 0
    view: int = 0
    spatial: int = 0

    def __post_init__(self) -> None:
        if min(self.fsdp, self.view, self.spatial) < 0:
            raise CaviaError("mesh.fsdp, mesh.view and mesh.spatial must be at least 0.")

    def resolve_for_batch(
        self, batch_size: int, views: int, device_count: int, latent_width: int = 1
    ) -> "MeshConfig":
        """Resolves zeros to the fewest shards of `latent_width`, then `views`, that fill a mesh."""
        for spatial in [self.spatial] if self.spatial else _list_divisors(latent_width):
            for view in [self.view] if self.view else _list_divisors(views):
                sample_shards, remainder = divmod(device_count, view * spatial)
                if (
                    not remainder
                    and batch_size % sample_shards == sample_shards % (self.fsdp or 1) == 0
                ):
                    return MeshConfig(self.fsdp, view, spatial)
        return self

    def shape(self, device_count: int, slice_count: int = 1) -> tuple[int, int, int, int]:
        """Returns the size of each of `AXES`, for `device_count` devices in all."""
        view, spatial = self.view or 1, self.spatial or 1
        devices_per_sample, slice_size = view * spatial, device_count // slice_count
        max_fsdp = MAX_WEIGHT_SHARDS // math.gcd(MAX_WEIGHT_SHARDS, devices_per_sample)
        fsdp = self.fsdp or math.gcd(max(slice_size // devices_per_sample, 1), max_fsdp)
        if device_count % (fsdp * devices_per_sample):
            raise CaviaError(
                f"mesh.fsdp × mesh.view × mesh.spatial = {fsdp} × {view} × {spatial} does not "
                f"divide {device_count} devices."
            )
        if slice_size % devices_per_sample:
            raise CaviaError(
                f"mesh.view × mesh.spatial = {view} × {spatial} does not fit inside one of "
                f"{slice_count} slices of {slice_size} devices."
            )
        return device_count // (fsdp * devices_per_sample), fsdp, view, spatial


def _list_divisors(count: int) -> list[int]:
    return [divisor for divisor in range(1, count + 1) if count % divisor == 0]


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Returns a mesh of `devices`, or all. The data axis crosses slices or GPU hosts first."""
    devices = devices or jax.devices()
    slice_count = len({getattr(device, "slice_index", 0) for device in devices})
    shape = config.shape(len(devices), slice_count)
    if slice_count == 1:
        device_grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        data_slices = math.gcd(shape[0], slice_count)
        inter_slice_shape = (data_slices, slice_count // data_slices, 1, 1)
        intra_slice_shape = [size // n for size, n in zip(shape, inter_slice_shape, strict=True)]
        device_grid = mesh_utils.create_hybrid_device_mesh(
            intra_slice_shape, inter_slice_shape, devices, allow_split_physical_axes=True
        )
    return Mesh(device_grid, AXES, (AxisType.Auto,) * len(AXES))


def make_abstract_mesh(shape: Sequence[int], tpu_kind: str | None = None) -> AbstractMesh:
    """Returns a mesh without devices, in which the axes that `shape` omits have size 1.

    With `tpu_kind`, tracing under it selects TPU kernels.
    """
    device = AbstractDevice(tpu_kind, 1, "tpu") if tpu_kind else None
    sizes = (*shape, *[1] * (len(AXES) - len(shape)))
    return AbstractMesh(sizes, AXES, (AxisType.Auto,) * len(AXES), abstract_device=device)


def count_shards(mesh: AnyMesh, axes: Sequence[str]) -> int:
    """Returns the number of devices along `axes` of `mesh` together."""
    return math.prod(mesh.shape[axis] for axis in axes)


def get_weight_spec(shape: Sequence[int], mesh: AnyMesh) -> P:
    """Shards the largest divisible axis of a weight of `shape`, or replicates it if small."""
    shard_count = count_shards(mesh, WEIGHT_AXES)
    divisible_axes = [axis for axis, size in enumerate(shape) if size % shard_count == 0]
    if math.prod(shape) < MIN_SHARDED_ELEMENTS or not divisible_axes:
        return P()
    largest_axis = max(divisible_axes, key=lambda axis: shape[axis])
    return P(*[None] * largest_axis, WEIGHT_AXES)


def get_batch_spec(shape: Sequence[int], mesh: AnyMesh) -> P:
    """Shards a `shape` that begins [sample, view] or, in cross-view attention, [sample, frame]."""
    sample_axes = SAMPLE_AXES if shape[0] % count_shards(mesh, SAMPLE_AXES) == 0 else None
    if len(shape) > 1 and shape[1] % mesh.shape["view"] == 0:
        return P(sample_axes, "view")
    return P(_BATCH_AXES if shape[0] % count_shards(mesh, _BATCH_AXES) == 0 else sample_axes)


def get_width_axes(shape: Sequence[int], mesh: AnyMesh, width: int = 0) -> tuple[str, ...]:
    """Returns the axes of `mesh` that shard the width of activations that begin as `shape` does.

    They are "spatial", and "view" if the batch leaves it unused; or none, unless together they
    divide `width`. Every count divides the default of 0.
    """
    is_view_used = get_batch_spec(shape, mesh)[-1] in ("view", _BATCH_AXES)
    unused_axes = ("spatial",) if is_view_used else ("spatial", "view")
    axes = tuple(axis for axis in unused_axes if mesh.shape[axis] > 1)
    # Never a subset: XLA would multiply a convolution's kernel gradient by the other axis's size.
    return axes if width % count_shards(mesh, axes) == 0 else ()


def count_width_shards(shape: Sequence[int], mesh: AnyMesh, width: int = 0) -> int:
    """Returns the number of devices along `get_width_axes(shape, mesh, width)`."""
    return count_shards(mesh, get_width_axes(shape, mesh, width))


def get_activation_spec(shape: Sequence[int], mesh: AnyMesh, width_axis: int | None = -2) -> P:
    """Shards `shape` as a batch, and also along `width_axis` if that follows its first two axes."""
    spec = get_batch_spec(shape, mesh)
    if width_axis is None or (index := width_axis % len(shape)) < 2:
        return spec
    axes = get_width_axes(shape, mesh, shape[index])
    return P(*spec, *[None] * (index - len(spec)), axes) if axes else spec


def get_weight_shardings(tree: PyTree, mesh: AnyMesh) -> PyTree:
    """Returns the sharding on `mesh` of each weight in `tree`."""
    return jax.tree.map(lambda leaf: NamedSharding(mesh, get_weight_spec(leaf.shape, mesh)), tree)


def get_batch_shardings(tree: PyTree, mesh: AnyMesh) -> PyTree:
    """Returns the sharding on `mesh` of each batch array in `tree`."""
    return jax.tree.map(lambda leaf: NamedSharding(mesh, get_batch_spec(leaf.shape, mesh)), tree)


def with_shardings(shapes: PyTree, shardings: PyTree) -> PyTree:
    """Returns abstract arrays like those in `shapes`, with the matching `shardings` attached."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        shapes,
        shardings,
    )


def with_weight_shardings(shapes: PyTree, mesh: AnyMesh | None) -> PyTree:
    """Shards the abstract weights `shapes` over `mesh`, or puts them on the first local device."""
    if mesh is None:
        device = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        return with_shardings(shapes, jax.tree.map(lambda _: device, shapes))
    return with_shardings(shapes, get_weight_shardings(shapes, mesh))


def count_bytes_per_device(tree: PyTree) -> int:
    """Returns the bytes that one device holds of the sharded real or abstract arrays in `tree`."""
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def make_global_array(value: Any, sharding: jax.sharding.Sharding) -> Array:
    """Shards a host `value` that every process holds, copying to each device only its part."""
    return jax.make_array_from_callback(value.shape, sharding, lambda index: value[index])


def init_sharded_params(init_params: Callable[[], PyTree], mesh: Mesh) -> PyTree:
    """Returns the weights that `init_params()` creates, sharded on `mesh` from the start."""
    shardings = get_weight_shardings(jax.eval_shape(init_params), mesh)
    if mesh.size == 1:  # nothing to split, and one large program is slow to compile
        with jax.default_device(jax.local_devices(backend="cpu")[0]):  # a GPU compiles slower still
            return jax.tree.map(make_global_array, jax.device_get(init_params()), shardings)
    return jax.jit(init_params, out_shardings=shardings)()


def constrain_activations(activations: Array, width_axis: int | None = -2) -> Array:
    """Constrains `activations` to their samples' devices, so that XLA gathers weights instead."""
    mesh = _get_active_mesh()
    if mesh is None:
        return activations
    return jax.lax.with_sharding_constraint(
        activations, get_activation_spec(activations.shape, mesh, width_axis)
    )


def constrain_batch(tree: PyTree) -> PyTree:
    """Constrains the arrays in `tree` to their samples' devices, with each frame whole."""
    return jax.tree.map(lambda leaf: constrain_activations(leaf, width_axis=None), tree)


@contextlib.contextmanager
def pinned_layers() -> Iterator[None]:
    """Constrains every layer's inputs and outputs, if the mesh shards within a sample.

    XLA then derives the halo exchanges and the norms' reductions along a sharded width.
    Cross-view attention shards frames where the other layers shard views. If a layer's input is
    sharded one way and its output the other, XLA silently gives it a wrong weight gradient.
    """
    mesh = _get_active_mesh()
    if mesh is None or count_shards(mesh, ("view", "spatial")) == 1:
        yield
        return

    def constrain(value: Any) -> Any:
        if getattr(value, "ndim", 0) < 4:  # embeddings have fewer axes, and are not constrained
            return value
        return constrain_activations(value, _layer_width_axis.get())

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, _: Any) -> Any:
        return constrain(call(*map(constrain, args), **kwargs))

    with nn.intercept_methods(intercept), use_width_axis(-2):
        yield


@contextlib.contextmanager
def use_width_axis(width_axis: int | None) -> Iterator[None]:
    """Makes layers and kernels shard the array axis `width_axis`, or with None keep frames whole.

    Around attention it must count from the front, since the heads add an axis at the back.
    """
    token = _layer_width_axis.set(width_axis)
    try:
        yield
    finally:
        _layer_width_axis.reset(token)


def can_shard_width(shape: Sequence[int]) -> bool:
    """Returns whether the active mesh has an axis left for the width of a batch of `shape`."""
    mesh = _get_active_mesh()
    return mesh is not None and count_width_shards(shape, mesh) > 1


def is_width_sharded(images: Array) -> bool:
    """Returns whether the layer being traced shards `images` [..., width, channel] by width."""
    mesh = _get_active_mesh()
    if mesh is None or _layer_width_axis.get() is None:
        return False
    return count_width_shards(images.shape, mesh, images.shape[-2]) > 1


def gather(weights: PyTree, dtype: DTypeLike) -> PyTree:
    """Replicates sharded weights on every device of the active mesh, inside a jitted function.

    Without it, XLA gathers activations wherever they are smaller than a weight.

    Args:
        weights: a tree of arrays.
        dtype: arrays of two or more axes are cast to it before they are transferred.

    Returns:
        The replicated tree or, without a mesh of several devices, `weights` unchanged.
    """
    mesh = _get_active_mesh()
    if mesh is None:
        return weights

    def gather_weight(weight: Array) -> Array:
        weight = weight.astype(dtype) if weight.ndim > 1 else weight
        weight = jax.lax.with_sharding_constraint(weight, get_weight_spec(weight.shape, mesh))
        return jax.lax.with_sharding_constraint(weight, P())

    return jax.tree.map(gather_weight, weights)


def run_per_shard(
    kernel: Callable[..., Any],
    activations: Sequence[Array],
    weights: Sequence[Array] = (),
    gather_axis: int | None = None,
) -> Any:
    """Calls `kernel`, which XLA cannot partition, per shard of `activations`, with `weights`.

    It gets all of `activations` but the first whole along `gather_axis`, as attention needs.
    """
    mesh = _get_active_mesh()
    if mesh is None:
        return kernel(*activations, *weights)
    spec = get_activation_spec(activations[0].shape, mesh, _layer_width_axis.get())
    if mesh.shape["spatial"] == 1:  # the gradient gets an all-reduce over each axis not in `spec`
        spec = P((*(spec[0] or ()), "spatial"), *spec[1:])
    gathered_axes = dict(enumerate(spec)).get(gather_axis) if gather_axis else None

    def run_kernel(*inputs: Array) -> Any:
        first, *others = inputs[: len(activations)]
        if gathered_axes:
            others = jax.lax.all_gather(others, gathered_axes, axis=gather_axis, tiled=True)
        return kernel(first, *others, *inputs[len(activations) :])

    in_specs = (spec,) * len(activations) + (P(),) * len(weights)
    sharded = jax.shard_map(run_kernel, in_specs=in_specs, out_specs=spec, check_vma=False)
    return sharded(*activations, *weights)


def _get_active_mesh() -> AbstractMesh | None:
    """Returns the current mesh if it has this module's axes and several devices, or else None."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.axis_names == AXES and mesh.size > 1 else None
