"""Converts images and video frames to sRGB, by their ICC profile or their colour tags."""

import contextlib
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageCms

from cavia_jax.io.filter_graph import build_filter_graph

if TYPE_CHECKING:
    import av

# Colour tags, as numbered in ITU-T H.273. Videos and HEIF's nclx box share them.
BT709, BT601, SRGB = 1, 6, 13
_HDR_TRANSFERS, _WIDE_PRIMARIES = (16, 18), (9, 11, 12)  # PQ and HLG; BT.2020 and P3
_SRGB_SCALE_OPTIONS = "out_primaries=bt709:out_transfer=iec61966-2-1:intent=relative_colorimetric"


def is_hdr_or_wide_gamut(primaries: int, transfer: int) -> bool:
    return transfer in _HDR_TRANSFERS or primaries in _WIDE_PRIMARIES


def build_srgb_graph(frame: "av.VideoFrame", width: int, height: int) -> Any:
    """Returns a graph that tone-maps frames like `frame` to sRGB, at `width` × `height`."""
    scale_options = f"{width}:{height}:flags=area:{_SRGB_SCALE_OPTIONS}"
    return build_filter_graph(frame, scale=scale_options, format="rgb24")


def to_srgb(image: Image.Image) -> Image.Image:
    """Converts `image` to sRGB by its ICC profile, or else by its nclx tags."""
    if image.mode not in ("RGB", "RGBA", "CMYK"):
        return image
    if profile := image.info.get("icc_profile"):
        return _apply_icc_profile(image, profile)
    if tags := image.info.get("nclx_profile"):
        return _apply_color_tags(image, tags["color_primaries"], tags["transfer_characteristics"])
    return image


def _apply_icc_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Converts `image` from `profile` to sRGB. Ignores a corrupt profile, as viewers do."""
    srgb = ImageCms.createProfile("sRGB")
    mode = "RGBA" if image.mode == "RGBA" else "RGB"
    with contextlib.suppress(ImageCms.PyCMSError):
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode=mode) or image
        )
        del image.info["icc_profile"]
    return image


def _apply_color_tags(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Converts `image` to sRGB, as a video frame tagged with `primaries` and `transfer` is."""
    if not is_hdr_or_wide_gamut(primaries, transfer):
        return image
    import av

    frame = av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")), "rgb24")
    frame.color_primaries, frame.color_trc = primaries, transfer
    try:
        graph = build_srgb_graph(frame, *image.size)
        graph.push(frame)
        converted = graph.pull().to_image()
    except av.FFmpegError:  # an unknown tag is ignored, like a corrupt profile
        return image
    if image.mode == "RGBA":
        converted.putalpha(image.getchannel("A"))
    converted.info = {key: value for key, value in image.info.items() if key != "nclx_profile"}
    return converted
