"""The types that readers yield, and the batches that training consumes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.files.posed_images import Distortion
from cavia_jax.errors import CaviaError

# static: nothing moves, so one video can be cut into several views.
# dynamic: several synchronised views. monocular: one view of a moving scene.
# photos: images of one scene, without poses or order.
Kind = Literal["static", "dynamic", "monocular", "photos"]

# Arrays that all begin [batch, view, frame]: "frames" (uint8), "camera_to_world", "intrinsics".
# With cached latents it also has "latent_mean" and "latent_std", and one frame per view.
Batch = dict[str, Any]

SPLITS = ("train", "test")


class SceneDroppedError(CaviaError):
    """A rule excludes the scene. It is listed as skipped, but does not count as a failure."""


@dataclass(frozen=True)
class View:
    """One camera's frames, at their original size.

    Args:
        frames: F Pillow images, which may be decoded lazily. RGBA frames keep their alpha.
        cameras: F cameras in any world frame and unit, or None for the kind "photos".
        aspect: the frames' true width over height, if their pixels are not square.
        distortion: the lens distortion of each frame, which the builder removes.
        masks: one image for each frame, white where its pixels are valid.
    """

    frames: Iterable[Image.Image]
    cameras: Cameras | None = None
    aspect: float | None = None
    distortion: Sequence[Distortion | None] | None = None
    masks: Iterable[Image.Image] | None = None


@dataclass(frozen=True)
class Clip:
    """One or more synchronised views of a scene.

    Args:
        views: views of equal length. Only a dynamic clip may have several, and they must start at
            one pose.
        kind: "static" if nothing moves, "dynamic" for several views of a moving scene, "monocular"
            for one, or "photos" for images without poses or order.
    """

    views: Sequence[View]
    kind: Kind = "static"


@dataclass(frozen=True)
class Scene:
    """The unit of work, of failure and of the split. It is sent to workers, so it must pickle.

    Args:
        name: identifies the scene in the store and in error messages.
        read: returns the scene's clips. It may be called more than once.
        split: "train" or "test", or None to let the builder choose.
        group: scenes of one group get the same split. The default is `name`.
        files: the files and directories that `read` uses. A resumed build reads the scene again if
            their contents have changed.
    """

    name: str
    read: Callable[[], Iterable[Clip]]
    split: str | None = None
    group: str | None = None
    files: Sequence[Path] = ()


@dataclass(frozen=True)
class LiveSource:
    """A source that generates its samples on demand, and stores none.

    Args:
        kind: "static", "dynamic" or "monocular". A monocular source is asked for one view.
        samples: called as `samples(numbers, *, views, frames, size, seed, split)`, where `numbers`
            holds B sample indices and `size` is (height, width). Returns a dictionary with uint8
            "frames" [B, V, F, H, W, 3], float32 "camera_to_world" [B, V, F, 4, 4] and normalised
            "intrinsics" [B, V, F, 3, 3], and optionally "depth" [B, V, 1, H, W]. The same arguments
            must give the same batch, or a resumed run would differ.
    """

    kind: Kind
    samples: Callable[..., Batch]
