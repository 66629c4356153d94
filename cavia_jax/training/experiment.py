"""The interface through which the trainer uses a model, its loss and its data."""

import abc
import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh
from jaxtyping import Array

from cavia_jax import runtime, sharding
from cavia_jax.data.clip import Batch
from cavia_jax.data.mixture import Stream
from cavia_jax.errors import CaviaError
from cavia_jax.models.codec import Params, select_trainable
from cavia_jax.models.config import ModelConfig
from cavia_jax.sampling.result import Result
from cavia_jax.training.config import LoraConfig, RunConfig
from cavia_jax.training.optimizer import make_optimizer
from cavia_jax.training.step import Metrics, TrainState, TrainStep
from cavia_jax.weights import lora
from cavia_jax.weights.finding import get_canonical_name, open_start
from cavia_jax.weights.folder import Folder, with_dtype
from cavia_jax.weights.tensors import check_shapes

Config = TypeVar("Config", bound=RunConfig)


@dataclass(frozen=True)
class Experiment(abc.ABC, Generic[Config]):
    """A model with its loss and its data: all that the trainer knows about it.

    A subclass sets the class variables, and implements the abstract methods.

    Args:
        config: the run's settings.
        pretrained_model: the model that `config.init_from` names, or None to train from scratch.

    Attributes:
        config_type: the `RunConfig` subclass that has this experiment's keys.
        folder_type: the `Folder` subclass that stores its model.
        masks_keys: whether its attention uses a key mask, which the kernel check then covers.
    """

    config_type: ClassVar[type]
    folder_type: ClassVar[type[Folder]]
    masks_keys: ClassVar[bool] = False

    config: Config
    pretrained_model: Folder | None = None

    @classmethod
    def open(cls, config: Config) -> Self:
        """Creates the experiment, and opens `config.init_from` without loading its weights.

        Raises:
            CaviaError: if `config.init_from` names no finished model, or one of a custom class
                that neither `config.model_class` nor `config.code` provides.
        """
        if not config.init_from:
            return cls(config)
        code = config.code or config.model_class
        pretrained_model = open_start(config.init_from, cls.folder_type, code)
        if isinstance(pretrained_model, cls.folder_type):  # another kind lends only its encoders
            pretrained_model.check_code()
            model_class = config.model_class or pretrained_model.custom_class
            config = dataclasses.replace(config, model_class=model_class)
        config = dataclasses.replace(config, init_from=get_canonical_name(pretrained_model))
        return cls(config, pretrained_model)

    @abc.abstractmethod
    def streams(self, split: str) -> list[Stream]:
        """Opens the data of `split`, "train" or "test", as one stream for each batch shape."""

    @abc.abstractmethod
    def prepare(self, frozen: Params, batch: Batch, keys: Array) -> Any:
        """Runs the part of a step that needs no gradient, under `jax.jit`.

        Args:
            frozen: the weights that do not train.
            batch: arrays that begin [B, V], from one of `streams`.
            keys: one PRNG key for each sample, [B].

        Returns:
            The `example` that `loss` gets: a NamedTuple with a field `sigma` [B], which
            validation replaces with fixed noise levels.
        """

    @abc.abstractmethod
    def loss(self, weights: Params, example: Any) -> tuple[Array, Metrics]:
        """Computes the loss that training differentiates.

        Args:
            weights: all networks' weights by their names, with LoRA merged, and each teacher's.
            example: what `prepare` returned.

        Returns:
            The scalar mean loss, and other scalars to log by their names.
        """

    @abc.abstractmethod
    def preview(self, weights: Params, batch: Batch, mesh: Mesh) -> list[tuple[Result, np.ndarray]]:
        """Generates validation's sample videos.

        Args:
            weights: as for `loss`, sharded over `mesh`.
            batch: from `get_preview_batch`. Every process holds all of it.
            mesh: the training mesh.

        Returns:
            For each sample, the generated `Result` and the true uint8 frames [V, F, H, W, 3].
        """

    @abc.abstractmethod
    def planned_batches(self, samples: int) -> tuple[list[tuple[float, Batch]], str]:
        """Describes the batches, for `cavia plan` and the gradient check. It reads no sample.

        Args:
            samples: the batch size.

        Returns:
            Each abstract batch with its fraction of the steps, the largest last; and a sentence
            that states any assumptions.
        """

    @abc.abstractmethod
    def attention_shapes(self) -> set[tuple[int, int]]:
        """Returns the (token count, head dimension) of every attention layer that trains."""

    def teachers(self) -> dict[str, Folder]:
        """Returns frozen models by name. `loss` finds each one's weights under that name."""
        return {}

    def get_preview_batch(self, streams: list[Stream], batch_size: int) -> Batch:
        """Returns the batch for `preview`: by default, from the stream with the most views."""
        stream = max(streams, key=lambda stream: (stream.views, stream.weight))
        return stream.get_batch(np.arange(batch_size))

    def get_fully_trained_layers(self) -> tuple[str, ...]:
        """Returns the names of the layers that train in full, even under LoRA."""
        return ()

    def get_camera_keys(self) -> tuple[str, ...]:
        """Returns the batch keys that validation swaps between samples, to measure `camera_gap`."""
        return ()

    def get_latent_width(self) -> int:
        """Returns the width that the mesh may shard, in latent cells; by default 1, for none."""
        return 1

    def scale_width(self, factor: float) -> "Experiment":
        """Returns this run with frames that are at least `factor` times as wide."""
        return self

    def narrow(self) -> "Experiment | None":
        """Returns a small experiment that shards alike, or None to skip the gradient check."""
        return None

    def make_narrow_experiment(
        self, cls: type["Experiment"], model_config: Any, **config_overrides: Any
    ) -> "Experiment":
        """Returns this run as a `cls` of `model_config` in float32, without weights or data."""
        lora_config = LoraConfig(min(self.config.lora.rank, 4))
        config = dataclasses.replace(
            self.config, dtype="float32", sources={}, lora=lora_config, **config_overrides
        )
        return cls(config, cls.folder_type(Path(), model_config, {}, []))

    @cached_property
    def dtype(self) -> jnp.dtype:
        """The dtype that the networks compute in."""
        return runtime.compute_dtype(self.config.dtype)

    @cached_property
    def model(self) -> Any:
        """The `LatentModel` to train. An `init_from` that does not exist is assumed to be SVD."""
        if self.pretrained_model:
            pretrained_config = self.pretrained_model.config
        else:
            pretrained_config = ModelConfig() if self.config.init_from else None
        model_config = self.config.model(pretrained_config)
        stock_class = self.folder_type.model_type
        model_class = self.config.model_class or stock_class
        # Loading finds the class by its name, among the globals of a file.
        if (
            stock_class not in getattr(model_class, "__mro__", ())
            or "." in model_class.__qualname__
        ):
            raise CaviaError(
                f"config.model_class must be a subclass of {stock_class.__name__} that is defined "
                f"at the top level of a file, not {model_class!r}."
            )
        remat = self.config.remat  # the trainer resolves "auto" for its step, once it has a mesh
        return model_class(model_config, self.dtype, True if remat == "auto" else remat)

    @cached_property
    def train_step(self) -> TrainStep:
        """The step that optimises `loss`, as the config describes it."""
        config = self.config
        optimizer = make_optimizer(config.optimizer, config.steps)
        return TrainStep(self, optimizer, config.optimizer.ema_decay, config.accumulation)

    def get_weight_shapes(self) -> tuple[Params, Params]:
        """Returns the abstract trainable weights, in float32, and the abstract frozen weights."""
        network, lora_config = self.model.network, self.config.lora
        pretrained = self.pretrained_model
        if lora_config.rank and pretrained and not isinstance(pretrained, self.folder_type):
            raise CaviaError(f"LoRA adapts a trained {network}, and {pretrained.path} has none.")
        shapes = self.model.get_param_shapes(self.model.config)
        trainable = lora.get_trainable_shapes(
            select_trainable(shapes),
            lora_config.rank,
            lora_config.targets,
            self.get_fully_trained_layers(),
            self._list_custom_weights(),
        )
        step_shapes = {name: tree for name, tree in shapes.items() if name != "decoder"}
        for name, teacher in self.teachers().items():
            step_shapes[name] = select_trainable(
                teacher.model_class.get_param_shapes(teacher.config)
            )
        return trainable, lora.get_frozen_shapes(with_dtype(step_shapes, self.dtype), trainable)

    def _list_custom_weights(self) -> set[str]:
        """Returns the names of the weights that the model's class has and the stock class lacks."""
        get_shapes, config = self.folder_type.get_tensor_shapes, self.model.config
        return get_shapes(config, type(self.model)).keys() - get_shapes(config).keys()

    def get_state_shapes(self, mesh: sharding.AnyMesh) -> TrainState:
        """Returns the abstract training state, with its shardings on `mesh`."""
        trainable, _ = self.get_weight_shapes()
        return sharding.with_weight_shardings(jax.eval_shape(self.train_step.init, trainable), mesh)

    def init_trainable_params(self, mesh: Mesh) -> Params:
        """Returns step 0's trainable weights on `mesh`: the pretrained model's, or random ones."""
        shapes, _ = self.get_weight_shapes()
        key = jax.random.key(self.config.seed)
        if not isinstance(self.pretrained_model, self.folder_type):
            return sharding.init_sharded_params(lambda: self.model.init(key), mesh)
        stored_shapes = self.pretrained_model.open_tensors().shapes
        model_shapes = self.folder_type.get_tensor_shapes(self.model.config, type(self.model))
        check_shapes(
            model_shapes | stored_shapes, stored_shapes | model_shapes, self.pretrained_model.path
        )  # of the tensors that both have
        flat_shapes = flatten_dict(shapes, sep="/")
        shared = {name: leaf for name, leaf in flat_shapes.items() if name in stored_shapes}
        loaded_params = self.pretrained_model.load_like(unflatten_dict(shared, "/"), mesh)

        def init_new_params() -> Params:
            # A stock layer that the pretrained model lacks reads a new condition, so it is zero.
            params = {
                name: jnp.zeros(leaf.shape)
                for name, leaf in flat_shapes.items()
                if name not in shared
            }
            if custom_names := self._list_custom_weights() & params.keys():
                initial_params = flatten_dict(self.model.init(key), sep="/")
                params |= {name: initial_params[name] for name in custom_names}
            adapters = lora.init_adapters(shapes.get(lora.ADAPTERS_KEY, {}), key)
            return unflatten_dict(params, "/") | {lora.ADAPTERS_KEY: adapters}

        new_params = sharding.init_sharded_params(init_new_params, mesh)
        return unflatten_dict(flatten_dict(loaded_params) | flatten_dict(new_params))

    def load_frozen_params(self, mesh: Mesh) -> Params:
        """Loads the weights that a step reads and does not train onto `mesh`, teachers included."""
        _, shapes = self.get_weight_shapes()
        params = {}
        for name, teacher in self.teachers().items():
            params[name] = teacher.load_like(shapes.pop(name), mesh)
        if self.pretrained_model and shapes:
            params |= self.pretrained_model.load_like(shapes, mesh)
        return params

    def load_decoder_params(self, mesh: Mesh) -> Params:
        """Loads the decoder onto `mesh`. Only previews need it, so training does not hold it."""
        if not self.pretrained_model:
            return {}
        return self.pretrained_model.load(self.dtype, mesh, networks=("decoder",))

    def export(self, params: Params, output_directory: Path, origin: dict[str, Any]) -> None:
        """Writes a model folder of the trained `params`, with LoRA's adapters merged.

        The frozen tensors are streamed from the pretrained model. `origin` goes into model.json.
        """
        config, model_class = self.model.config, type(self.model)
        stored = self.pretrained_model.open_tensors() if self.pretrained_model else None
        read = lora.make_merged_reader(params, stored)
        names = self.folder_type.get_tensor_shapes(config, model_class)
        tensors = ((name, read(name)) for name in names)
        self.folder_type.write(output_directory, config, tensors, origin, model_class)
