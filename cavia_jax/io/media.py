"""Reads and writes images and videos. PyAV is imported only when a file needs it."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cavia_jax.errors import CaviaError
from cavia_jax.io.color import BT601, BT709, SRGB, to_srgb
from cavia_jax.io.video_reader import read_resampled_video as read_resampled_video
from cavia_jax.io.video_reader import read_video as read_video
from cavia_jax.io.video_reader import to_ffmpeg_path
from cavia_jax.process import MAX_IMAGE_PIXELS

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

HEIF_SUFFIXES = (".heic", ".heif", ".hif")  # Pillow lists them only once their plugin is loaded
# The files that a directory search treats as videos.
VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts"),
    *(".3gp", ".3g2", ".wmv", ".asf", ".flv", ".mxf", ".ogv", ".vob", ".dv"),
)

DRAFT_SIDE = 4096  # a JPEG at least twice this size is decoded at a reduced scale


def open_image(source: str | os.PathLike[str] | bytes) -> Image.Image:
    """Decodes the file or bytes `source`, without applying its orientation or colour profile."""
    name = "a frame" if isinstance(source, bytes) else f"the image {source}"
    try:
        with _open_lazily(source) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (DRAFT_SIDE, DRAFT_SIDE))
            image.load()
            return image
    except Image.DecompressionBombError as error:
        # Pillow warns above its limit, and raises above twice that.
        pixel_limit = min(2 * (Image.MAX_IMAGE_PIXELS or MAX_IMAGE_PIXELS), MAX_IMAGE_PIXELS)
        hint = f"cavia_jax.configure_process() raises the limit to {MAX_IMAGE_PIXELS:,}."
        raise CaviaError(
            f"Cannot read {name}: it has over {pixel_limit:,} pixels.",
            hint=hint if pixel_limit < MAX_IMAGE_PIXELS else None,
        ) from error
    except Image.UnidentifiedImageError as error:
        raise CaviaError(f"Cannot read {name}: it is not an image of a known format.") from error
    except (OSError, ValueError, EOFError, SyntaxError, RuntimeError) as error:
        reason = str(getattr(error, "strerror", None) or error).strip(".\n")
        raise CaviaError(f"Cannot read {name}: {reason}.") from error


def _open_lazily(source: str | os.PathLike[str] | bytes) -> Image.Image:
    """Opens `source` without decoding it, and loads the HEIC plugin only if it is needed."""
    file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
    try:
        return Image.open(file)
    except Image.UnidentifiedImageError:
        import pi_heif  # for phones' HEIC

        pi_heif.register_heif_opener()
        return Image.open(file)


def read_image(source: ImageLike) -> Image.Image:
    """Reads an image as upright 8-bit sRGB. Transparent pixels become white.

    Args:
        source: a file path, a Pillow image, or an array [H, W] or [H, W, 1, 3 or 4]. Floats range
            from 0 to 1, uint16 to 65535, and other integers to 255.

    Returns:
        A Pillow image in mode RGB.

    Raises:
        CaviaError: if the file is unreadable or too large, or the array's shape or range is wrong.
    """
    if isinstance(source, str | os.PathLike):
        return read_image(open_image(source))
    if not isinstance(source, Image.Image):
        return read_image(_array_to_image(np.asarray(source)))
    image = to_srgb(ImageOps.exif_transpose(source))
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not rescale them
        values = np.asarray(image)
        image = _array_to_image(values if image.mode == "F" else values.astype(np.uint16))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _array_to_image(values: np.ndarray) -> Image.Image:
    """Converts `values` [H, W] or [H, W, C] from its dtype's range to an 8-bit image."""
    if values.ndim == 3 and values.shape[-1] == 1:
        values = values[..., 0]
    if values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)) or not values.size:
        raise CaviaError(f"An image is [height, width, 1, 3 or 4], not {list(values.shape)}.")
    if values.dtype.kind in "fb":
        max_value = 1
    elif values.dtype == np.uint16:
        max_value = 65535
    else:
        max_value = 255
    if not 0 <= values.min() <= values.max() <= max_value:
        raise CaviaError(f"An image of {values.dtype} must hold values from 0 to {max_value}.")
    return Image.fromarray(np.rint(values * np.float32(255 / max_value)).astype(np.uint8))


def fit_image(image: Image.Image, size: tuple[int, int], aspect: float | None = None) -> np.ndarray:
    """Takes the largest centre crop with the aspect ratio of `size`, and resizes it to `size`.

    Args:
        image: a Pillow image, as from `read_image`.
        size: the output's (height, width) in pixels.
        aspect: the image's true width over height, if its pixels are not square.

    Returns:
        Uint8 [height, width, 3], for an RGB image.
    """
    box = get_crop_box(image, size, aspect)
    return np.asarray(image.resize(size[::-1], Image.Resampling.LANCZOS, box))


def get_crop_box(
    image: Image.Image, size: tuple[int, int], aspect: float | None = None
) -> tuple[float, float, float, float]:
    """Returns the (left, top, right, bottom) of the crop that `fit_image` takes, in pixels."""
    aspect_ratio_quotient = (aspect or image.width / image.height) / (size[1] / size[0])
    left, top = (
        (1 - np.minimum([1 / aspect_ratio_quotient, aspect_ratio_quotient], 1)) / 2 * image.size
    )
    return left, top, image.width - left, image.height - top


def write_video(file: Path, frames: np.ndarray, fps: int) -> None:
    """Writes an H.264 video that browsers can play.

    Args:
        file: the output path, such as "video.mp4". An existing file is overwritten.
        frames: uint8 [F, H, W, 3] in sRGB. An odd height or width is padded by one pixel.
        fps: frames per second.
    """
    import av

    # 4:2:0 chroma needs even sides.
    padding = ((0, 0), (0, frames.shape[1] % 2), (0, frames.shape[2] % 2), (0, 0))
    frames = np.pad(frames, padding, mode="edge")
    with av.open(to_ffmpeg_path(file), "w") as container:
        stream = container.add_stream("libx264", fps, {"crf": "15", "preset": "veryfast"})
        codec = stream.codec_context
        codec.height, codec.width = frames.shape[1:3]
        codec.pix_fmt = "yuv420p"
        # Without tags a player guesses the colour space, and its guess depends on the size.
        # BT.601's matrix is also what readers that ignore the tags assume.
        codec.colorspace, codec.color_primaries, codec.color_trc = BT601, BT709, SRGB
        codec.color_range = av.video.reformatter.ColorRange.MPEG
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_gif(file: Path, frames: np.ndarray, fps: int) -> None:
    """Writes `frames`, uint8 [F, H, W, 3], to `file` as a looping GIF at about `fps`."""
    # One palette, computed from a sample of all frames, keeps colours from flickering.
    pixels = frames.reshape(-1, 1, 3)
    sample = pixels[np.random.default_rng(0).integers(len(pixels), size=2**14)]
    palette = Image.fromarray(sample).quantize(256, Image.Quantize.MEDIANCUT)
    with ThreadPoolExecutor() as pool:
        first, *rest = pool.map(
            lambda f: Image.fromarray(f).quantize(palette=palette, dither=Image.Dither.NONE), frames
        )
    duration = 10 * round(100 / fps)  # GIF counts in hundredths of a second
    first.save(file, save_all=True, append_images=rest, duration=duration, loop=0, optimize=False)
