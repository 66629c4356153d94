"""Masks of a photo's valid pixels: supplied ones, or segmentations without people and vehicles."""

import functools
import re
from typing import Any

import numpy as np
from PIL import Image

from cavia_jax.data.readers.images import has_aspect
from cavia_jax.errors import CaviaError
from cavia_jax.io.hub import load_processor_and_network
from cavia_jax.io.media import ImageLike, read_image

# As ADE20K, Cityscapes, COCO and Pascal VOC name them.
PERSON_LABELS = {"person", "people", "pedestrian", "rider"}
VEHICLE_LABELS = {
    "car",
    "van",
    "bus",
    "truck",
    "caravan",
    "trailer",
    "train",
    "boat",
    "ship",
    "vehicle",
}
VEHICLE_LABELS |= {"bicycle", "motorcycle", "motorbike", "minibike", "airplane", "aeroplane"}


def read_mask(source: ImageLike, photo: Image.Image) -> Image.Image:
    """Reads the mask `source` of `photo` as a 1-bit image, white for valid pixels as in COLMAP.

    Its values may range to 255 or to 1.
    """
    mask = read_image(source).convert("L")
    if not has_aspect(mask, photo.width / photo.height):
        name = "A mask" if isinstance(source, Image.Image | np.ndarray) else f"The mask {source}"
        raise CaviaError(
            f"{name} is {mask.width}×{mask.height}, which is not the shape of its photo "
            f"({photo.width}×{photo.height} when upright)."
        )
    values = np.asarray(mask)
    return Image.fromarray(values > (0 if values.max() == 1 else 127))


def segment_photo(photo: Image.Image, segmenter: str) -> Image.Image:
    """Returns a 1-bit mask of `photo`, black where `segmenter` finds people or vehicles."""
    processor, network, masked_class_ids = load_segmenter(segmenter)
    import torch

    with torch.inference_mode():
        inputs = processor(images=photo, return_tensors="pt").to(network.device)
        probabilities = network(**inputs).logits[0].softmax(0)
    # Summed, so that a pixel split between "car" and "van" is still masked.
    valid_probability = 1 - probabilities[masked_class_ids].sum(0).float().cpu().numpy()
    upsampled = Image.fromarray(valid_probability).resize(photo.size, Image.Resampling.BILINEAR)
    return Image.fromarray(np.asarray(upsampled) > 0.5)


@functools.lru_cache(maxsize=1)
def load_segmenter(name: str) -> tuple[Any, Any, list[int]]:
    """Returns the processor and network of model `name`, and its ids of people and vehicles."""
    processor, network = load_processor_and_network(name, "AutoModelForSemanticSegmentation")
    import torch

    if getattr(processor, "do_center_crop", False):
        processor.do_center_crop = False  # the mask must cover the whole photo
    masked_class_ids = [
        class_id
        for class_id, label in network.config.id2label.items()
        if re.split("[,;]", label)[0].strip().lower() in PERSON_LABELS | VEHICLE_LABELS
    ]
    if not masked_class_ids:
        raise CaviaError(f"The segmenter {name} has no class of people or vehicles.")
    return processor, network.to("cuda" if torch.cuda.is_available() else "cpu"), masked_class_ids
