"""Validates one interpolation's inputs, and completes them from the model's defaults."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from cavia_jax.data.readers.masks import read_mask, segment_photo
from cavia_jax.diffusion.sampling import MAX_STEPS
from cavia_jax.diffusion.sampling_plan import SamplingPlan
from cavia_jax.errors import CaviaError, check_integer, check_non_negative
from cavia_jax.io.media import ImageLike, fit_image, read_image
from cavia_jax.keyframes.conditioning import get_valid_patch_mask
from cavia_jax.keyframes.model_config import MAX_KEYFRAMES, KeyframeConfig
from cavia_jax.sampling.result import get_source_name

MASKED_PIXEL_VALUE = 128


@dataclass(frozen=True)
class Request:
    """One interpolation, with every option resolved. Building it needs no weights."""

    photos: np.ndarray  # uint8 [photo, H, W, 3], cropped and resized to the model's size
    masks: np.ndarray | None  # bool [photo, H, W], true at valid pixels
    lighting: np.ndarray  # uint8 [H, W, 3]
    seed: int
    plan: SamplingPlan
    record: dict[str, Any]  # the options, for run.json


def make_request(
    config: KeyframeConfig,
    photos: Sequence[ImageLike],
    *,
    lighting: ImageLike | None = None,
    masks: Sequence[ImageLike] | None = None,
    segmenter: str | None = None,
    seed: int = 0,
    steps: int | None = None,
    guidance: float | None = None,
) -> Request:
    """Validates a request to the model of `config`. See `Interpolator.__call__` for the rest."""
    size = config.settings.size
    photo_count = 1 if isinstance(photos, str | os.PathLike | Image.Image) else len(photos)
    if not 2 <= photo_count <= MAX_KEYFRAMES:
        raise CaviaError(f"Give 2 to {MAX_KEYFRAMES} photos, not {photo_count}.")
    if masks is not None and segmenter:
        raise CaviaError("Give masks or a segmenter, not both.")
    if masks is not None and len(masks) != photo_count:
        raise CaviaError(f"Give one mask for each of the {photo_count} photos, not {len(masks)}.")
    seed = check_integer("seed", seed, 0, 2**64 - 1)
    plan = resolve_ddim_sampling(config, steps, guidance)

    images = [read_image(photo) for photo in photos]
    pixels = np.stack([fit_image(image, size) for image in images])
    lighting_pixels = pixels[0] if lighting is None else fit_image(read_image(lighting), size)
    valid_masks = None
    if masks is not None:
        valid_masks = _fit_masks(config, list(map(read_mask, masks, images)), images)
    elif segmenter:
        valid_masks = _fit_masks(config, [segment_photo(x, segmenter) for x in images], images)
    if valid_masks is not None and lighting is None:
        lighting_pixels = np.where(valid_masks[0, ..., None], lighting_pixels, MASKED_PIXEL_VALUE)
    record = {
        "photos": [get_source_name(photo) for photo in photos],
        "lighting": get_source_name(lighting),
        "masks": None if masks is None else [get_source_name(mask) for mask in masks],
        "segmenter": segmenter,
        "seed": seed,
        **plan.record,
        "size": list(size),
    }
    return Request(pixels, valid_masks, lighting_pixels, seed, plan, record)


def resolve_ddim_sampling(
    config: KeyframeConfig, steps: int | None = None, guidance: float | None = None
) -> SamplingPlan:
    """Returns the plan of `steps` DDIM steps at one `guidance` scale. None takes the default."""
    settings = config.settings
    steps = check_integer("steps", settings.steps if steps is None else steps, 1, MAX_STEPS)
    guidance = check_non_negative("guidance", settings.guidance if guidance is None else guidance)
    return SamplingPlan(
        schedule=config.timesteps.make_ddim_schedule(steps),
        guidance=(guidance, guidance),
        guidance_mask=(guidance != 1,) * steps,
        record={"steps": steps, "guidance": guidance},
    )


def _fit_masks(
    config: KeyframeConfig, masks: Sequence[Image.Image], photos: Sequence[Image.Image]
) -> np.ndarray:
    """Crops and resizes each mask like its photo, to bool [photo, H, W].

    Raises:
        CaviaError: if a mask leaves no whole patch of its photo.
    """
    valid_masks = np.stack(
        [
            fit_image(mask.convert("L"), config.settings.size, photo.width / photo.height) > 127
            for mask, photo in zip(masks, photos, strict=True)
        ]
    )
    patch_masks = get_valid_patch_mask(valid_masks[None], config.pixels_per_token)[0]
    for photo_index, patch_mask in enumerate(patch_masks):
        if not patch_mask.any():
            raise CaviaError(
                f"The mask of photo {photo_index + 1} leaves none of its patches. "
                "A mask is white at the pixels to use."
            )
    return valid_masks
