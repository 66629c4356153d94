"""The autoencoder and CLIP, the frozen networks that surround every model's denoiser."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Shaped, UInt8

from cavia_jax import sharding
from cavia_jax.models import clip
from cavia_jax.models.autoencoder import Decoder, Encoder
from cavia_jax.models.config import CodecConfig, Remat

# A tree with a key for each network: the trained one, and "encoder", "decoder" and "clip".
Params = dict[str, Any]
Config = TypeVar("Config", bound=CodecConfig)

# Brings pixels in [-1, 1] to about unit variance, as the autoencoder's scaling does its latents.
PATCH_SCALE = 2.0
FROZEN_NETWORKS = ("encoder", "decoder", "clip", "ray_encoder")


def select_trainable(params: Params) -> Params:
    """Returns the part of `params` that `init` creates: the denoiser, and a subclass's own keys."""
    return {name: tree for name, tree in params.items() if name not in FROZEN_NETWORKS}


def normalize_pixels(pixels: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Converts uint8 `pixels` to float32 in [-1, 1]."""
    return pixels.astype(jnp.float32) / 127.5 - 1


def to_uint8(pixels: Float[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """Clips and rounds `pixels` in [-1, 1] to uint8."""
    return jnp.rint(jnp.clip((pixels + 1) * 127.5, 0, 255)).astype(jnp.uint8)


def make_shape_struct(*shape: int) -> Any:
    """Returns an abstract float32 array of `shape`."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def init_params(network: nn.Module, key: Array | None, *inputs: Any) -> Any:
    """Initialises `network` for the abstract `inputs`. If `key` is None, returns only shapes."""
    if key is None:
        return jax.eval_shape(functools.partial(network.init, {}), *inputs)["params"]
    return network.lazy_init(key, *inputs)["params"]


def _apply_sharded(network: nn.Module, params: Any, x: Array) -> Array:
    """Applies the encoder or decoder `network` to `x`, sharded by width where the mesh allows."""
    with (
        sharding.pinned_layers() if sharding.can_shard_width(x.shape) else contextlib.nullcontext()
    ):
        return jnp.asarray(network.apply({"params": params}, x), jnp.float32)


@dataclass(frozen=True)
class LatentModel(Generic[Config]):
    """The base class of the models: their networks, as pure functions of the weights.

    A subclass sets `network`, implements `init`, and adds the methods that apply its denoiser.
    Methods take and return float32 arrays, whatever `dtype` is.

    Args:
        config: the networks' sizes. It must be hashable.
        dtype: the dtype that the networks compute in.
        remat: what the gradient recomputes: whole blocks (True), nothing (False), or all but the
            outputs of "attention", or of attention and all "matmuls" and convolutions.
    """

    network: ClassVar[str]  # the trained network's key among the parameters

    config: Config
    dtype: DTypeLike = jnp.float32
    remat: Remat = False

    def init(self, key: Array) -> Params:
        """Initialises the trained network.

        Args:
            key: a PRNG key.

        Returns:
            Its float32 weights, under the key that `network` names.
        """
        raise NotImplementedError

    @classmethod
    @functools.cache
    def get_param_shapes(cls, config: Config) -> Params:
        """Traces the networks, without allocating any weights.

        Args:
            config: the networks' sizes.

        Returns:
            A `jax.ShapeDtypeStruct` for each weight, by network. It is cached: do not modify it.
        """
        model = cls(config)
        return model.get_trainable_shapes() | model.init_frozen(None)

    def get_trainable_shapes(self) -> Params:
        """Returns what `init` does, with a `jax.ShapeDtypeStruct` in place of each weight."""
        return jax.eval_shape(self.init, jax.random.key(0))

    def init_frozen(self, key: Array | None) -> Params:
        """Initialises the networks that do not train.

        Args:
            key: a PRNG key, or None for only the weights' shapes.

        Returns:
            The float32 weights of those of "encoder", "decoder" and "clip" that the model has.
        """
        config = self.config
        params = {}
        if config.autoencoder:
            side, channels = config.pixels_per_latent, config.latent_channels
            pixels = make_shape_struct(1, side, side, 3)
            latents = make_shape_struct(1, 1, 1, 8, 8, channels)
            params["encoder"] = init_params(Encoder(config.autoencoder), key, pixels)
            params["decoder"] = init_params(Decoder(config.autoencoder), key, latents)
        if config.clip:
            side = config.clip.image_size
            images = make_shape_struct(1, side, side, 3)
            params["clip"] = init_params(clip.ClipEncoder(config.clip), key, images)
        return params

    @property
    def latent_scale(self) -> float:
        """The factor that brings the output of `encode` to about unit variance."""
        autoencoder = self.config.autoencoder
        return autoencoder.scaling_factor if autoencoder else PATCH_SCALE

    def pixel_unshuffle(self, maps: Shaped[Array, "*images height width channel"]) -> Array:
        """Moves the pixels of each latent cell into the channel axis.

        Args:
            maps: per-pixel values [..., H, W, C].

        Returns:
            [..., H / p, W / p, p·p·C], where p is `config.pixels_per_latent`.
        """
        side = self.config.pixels_per_latent
        return rearrange(maps, "... (h p) (w q) c -> ... h w (p q c)", p=side, q=side)

    def encode_video(
        self, params: Params, pixels: Float[Array, "*clips frame height width 3"]
    ) -> Array:
        """Encodes clips one frame at a time, since all at once needs more memory than a step.

        Args:
            params: weights that include "encoder", if the model has an autoencoder.
            pixels: frames [..., F, H, W, 3] in [-1, 1].

        Returns:
            The posterior's means [..., F, h, w, c], multiplied by `latent_scale`.
        """
        if self.config.autoencoder is None:
            return self.pixel_unshuffle(pixels) * self.latent_scale
        frames = jnp.moveaxis(pixels, -4, 0)
        means = jax.lax.map(
            lambda frame: self.encode(params, sharding.constrain_activations(frame))[0], frames
        )
        return jnp.moveaxis(means, 0, -4) * self.latent_scale

    def encode(
        self, params: Params, pixels: Float[Array, "*images height width 3"]
    ) -> tuple[Array, Array]:
        """Encodes images. Without an autoencoder, the latents are patches of pixels.

        Args:
            params: weights that include "encoder", if the model has an autoencoder.
            pixels: images [..., H, W, 3] in [-1, 1].

        Returns:
            The posterior's mean and standard deviation, each [..., h, w, c] and unscaled.
        """
        if self.config.autoencoder is None:
            patches = self.pixel_unshuffle(pixels)
            return patches, jnp.zeros_like(patches)
        if pixels.ndim == 4 and sharding.can_shard_width((len(pixels), 1)):
            mean, std = LatentModel.encode(self, params, pixels[:, None])  # the mesh's view axis
            return mean[:, 0], std[:, 0]
        encoder = Encoder(self.config.autoencoder)
        moments = _apply_sharded(encoder, params["encoder"], pixels.astype(self.dtype))
        mean, log_variance = jnp.split(moments, 2, axis=-1)
        return mean, jnp.exp(0.5 * jnp.clip(log_variance, -30, 20))

    def decode(self, params: Params, latents: Float[Array, "*clips frame h w c"]) -> Array:
        """Decodes whole clips.

        Args:
            params: weights that include "decoder", if the model has an autoencoder.
            latents: [..., F, h, w, c], multiplied by `latent_scale`.

        Returns:
            Frames [..., F, H, W, 3] in about [-1, 1].
        """
        latents = latents / self.latent_scale
        if self.config.autoencoder is None:
            side = self.config.patch_size
            return rearrange(latents, "... h w (p q c) -> ... (h p) (w q) c", p=side, q=side)
        decoder = Decoder(self.config.autoencoder)
        return _apply_sharded(decoder, params["decoder"], latents.astype(self.dtype))

    def embed_image(
        self, params: Params, pixels: Float[Array, "batch height width 3"]
    ) -> Array | None:
        """Computes CLIP's image embedding.

        Args:
            params: weights that include "clip", if the model has CLIP.
            pixels: images [B, H, W, 3] in [-1, 1], of any size.

        Returns:
            [B, `config.clip.projection_width`], or None if the model has no CLIP.
        """
        if self.config.clip is None:
            return None
        images = clip.preprocess_images(pixels, self.config.clip.image_size).astype(self.dtype)
        embedding = clip.ClipEncoder(self.config.clip).apply({"params": params["clip"]}, images)
        return jnp.asarray(embedding, jnp.float32)
