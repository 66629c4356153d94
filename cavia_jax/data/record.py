"""A clip as the store holds it: compressed frames, which are decoded only when used."""

import io
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.data.clip import Clip, Kind, View
from cavia_jax.errors import CaviaError

JPEG_QUALITY = 90  # without chroma subsampling; at 95 the loader reads 40% more


class CorruptRecordError(CaviaError):
    """A record's stored bytes are corrupt, so retrying cannot help."""


@dataclass(frozen=True, eq=False)
class Record:
    """A stored clip. Each sequence holds view 0's frames, then view 1's, and so on."""

    name: str
    kind: Kind
    views: int
    frames: Sequence[bytes]  # JPEG, or PNG where there is transparency
    cameras: Cameras | None  # in the source's world frame
    masks: Sequence[bytes] = ()  # PNG
    latents: Sequence[bytes] = ()  # .npy of float16 [2, h, w, c]: the mean and the log variance
    inverse_depths: np.ndarray | None = None  # see `measure_inverse_depths`; None if not measured

    @property
    def length(self) -> int:
        """The number of frames in each view."""
        return len(self.frames) // self.views

    @property
    def has_alpha(self) -> bool:
        return any(frame.startswith(b"\x89PNG") for frame in self.frames)

    def image(self, index: int, background: tuple[int, ...] = (255, 255, 255)) -> np.ndarray:
        """Decodes frame `index` as uint8 [H, W, 3], composited over the RGB `background`."""
        import cv2  # unlike Pillow, it decodes without the GIL and straight into an array

        pixels = cv2.imdecode(np.frombuffer(self.frames[index], np.uint8), cv2.IMREAD_UNCHANGED)
        if pixels is None:
            raise CorruptRecordError(f"Frame {index} of {self.name} is corrupt.")
        if pixels.shape[-1] == 3:
            return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
        foreground = Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA))
        composite = Image.new("RGB", foreground.size, background)
        composite.paste(foreground, mask=foreground)
        return np.asarray(composite)

    def decode_mask(self, index: int) -> np.ndarray:
        """Returns the mask [H, W] of frame `index`, which is true for valid pixels."""
        return np.asarray(Image.open(io.BytesIO(self.masks[index])))


def to_records(clip: Clip, name: str, size: tuple[int, int], max_frames: int) -> Iterator[Record]:
    """Fits the frames of `clip` to `size` (height, width), and yields it as records called `name`.

    A single posed view of over `max_frames` frames is cut into equal records.
    """
    _check_views(clip)
    views = [list(_encode_view(view, size)) for view in clip.views]
    if len({len(view) for view in views}) > 1 or not views[0]:
        raise CaviaError(f"The views have {[len(view) for view in views]} frames.")
    frames, masks, intrinsics = zip(*itertools.chain(*views), strict=True)
    poses = [view.cameras.camera_to_world for view in clip.views if view.cameras]
    cameras = Cameras(np.concatenate(poses), np.array(intrinsics)) if poses else None

    record_count = (
        math.ceil(len(frames) / max_frames) if clip.kind in ("static", "monocular") else 1
    )
    bounds = [
        len(frames) * record_index // record_count for record_index in range(record_count + 1)
    ]
    for start, stop in itertools.pairwise(bounds):
        yield Record(
            name if record_count == 1 else f"{name}[{start}:{stop}]",
            clip.kind,
            len(views),
            frames[start:stop],
            cameras[start:stop] if cameras else None,
            masks[start:stop] if all(masks) else (),
        )


def _check_views(clip: Clip) -> None:
    """Raises CaviaError if the views of `clip` do not suit its kind or each other."""
    if not clip.views or (len(clip.views) > 1 and clip.kind != "dynamic"):
        raise CaviaError(f"A {clip.kind} clip cannot have {len(clip.views)} views.")
    if any((view.cameras is None) != (clip.kind == "photos") for view in clip.views):
        raise CaviaError("Every view needs cameras, and photos have none.")
    if len({view.masks is None for view in clip.views}) > 1:
        raise CaviaError("Either all views have masks, or none.")
    start_poses = [view.cameras.camera_to_world[0] for view in clip.views if view.cameras]
    if not all(np.allclose(start, start_poses[0], atol=1e-4) for start in start_poses):
        raise CaviaError("The views do not start at one pose.")


def _encode_view(view: View, size: tuple[int, int]) -> Iterator[tuple[bytes, bytes, np.ndarray]]:
    """Yields (frame bytes, mask bytes, intrinsics) for each frame of `view`, fitted to `size`.

    Only one full-size frame is in memory at a time.
    """
    from cavia_jax.data.frames import fit_frame  # keeps OpenCV out of synthetic training

    masks = iter(view.masks or ())
    frame_count = 0
    for index, frame in enumerate(view.frames):
        if view.cameras and index == len(view.cameras):
            raise CaviaError(f"There are more frames than the {len(view.cameras)} cameras.")
        source_intrinsics = view.cameras.intrinsics[index] if view.cameras else np.eye(3)
        distortion = view.distortion[index] if view.distortion else None
        fit_arguments = (source_intrinsics, size, view.aspect, distortion)
        fitted, intrinsics = fit_frame(_to_rgb_or_rgba(frame), *fit_arguments)
        mask = b""
        if view.masks is not None:
            if (source_mask := next(masks, None)) is None:
                raise CaviaError("There are fewer masks than frames.")
            fitted_mask, _ = fit_frame(source_mask.convert("L"), *fit_arguments)
            mask = _compress_image(fitted_mask.convert("1", dither=Image.Dither.NONE))
        yield _compress_image(fitted), mask, intrinsics
        frame_count += 1
    if view.cameras and frame_count < len(view.cameras):
        raise CaviaError(f"There are {frame_count} frames for {len(view.cameras)} cameras.")


def _to_rgb_or_rgba(image: Image.Image) -> Image.Image:
    """Converts `image` to RGBA if any pixel is transparent, and otherwise to RGB."""
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        if np.asarray(rgba.getchannel("A")).min() < 255:
            return rgba
    return image.convert("RGB")


def _compress_image(image: Image.Image) -> bytes:
    """Encodes an RGB `image` as JPEG, and any other as PNG."""
    buffer = io.BytesIO()
    if image.mode == "RGB":
        image.save(buffer, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    else:
        image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
