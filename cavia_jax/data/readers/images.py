"""Reads image files as the frames of a view."""

from collections.abc import Callable, Sequence
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

from cavia_jax.cameras.files.order import split_into_paths
from cavia_jax.cameras.files.posed_images import PosedImage, to_cameras
from cavia_jax.data.clip import Clip, View
from cavia_jax.errors import CaviaError
from cavia_jax.io.media import HEIF_SUFFIXES, open_image, read_image, to_srgb

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", *HEIF_SUFFIXES)
DOWNSCALED_DIRECTORY_NAMES = ("images_2", "images_4", "images_8")


def open_frame(source: Path | bytes, aspect: float | None = None) -> Image.Image:
    """Opens `source` in the orientation of its calibration, whose width over height is `aspect`.

    COLMAP ignores the EXIF orientation, so it is applied only if the aspect ratio requires it.
    """
    name = source if isinstance(source, Path) else "a frame"
    image = open_image(source)
    if aspect and not has_aspect(image, aspect):
        image = ImageOps.exif_transpose(image)
        if not has_aspect(image, aspect):
            raise CaviaError(
                f"{name} is {image.width}×{image.height}, but its camera describes an image "
                f"{aspect:.3f} times as wide as high: it was cropped or turned since."
            )
    image.getexif().pop(ExifTags.Base.Orientation, None)
    keeps_mode = image.has_transparency_data or image.mode == "RGB"
    return to_srgb(image) if keeps_mode else read_image(image)


def has_aspect(image: Image.Image, aspect: float) -> bool:
    """Returns whether the width over height of `image` is `aspect`, to within rounding."""
    rounding = 1 / image.width + 1 / image.height  # of a smaller copy's sides
    return abs(image.width / image.height / aspect - 1) < 0.01 + rounding


def make_posed_view(
    posed_images: Sequence[PosedImage], find_image: Callable[[str], Path | None]
) -> View:
    """Returns a view of the `posed_images` whose files `find_image` finds by name."""
    files = _find_image_files(posed_images, find_image)
    return View(
        frames=(
            open_frame(file, posed_image.aspect or _infer_aspect(posed_image))
            for posed_image, file in files.items()
        ),
        cameras=to_cameras(list(files)),
        distortion=[posed_image.distortion for posed_image in files],
    )


def make_posed_clips(
    posed_images: Sequence[PosedImage], find_image: Callable[[str], Path | None]
) -> list[Clip]:
    """Splits the `posed_images` that `find_image` finds into paths, and returns a clip for each."""
    paths = split_into_paths(list(_find_image_files(posed_images, find_image)))
    return [Clip([make_posed_view(path, find_image)]) for path in paths]


def _find_image_files(
    posed_images: Sequence[PosedImage], find_image: Callable[[str], Path | None]
) -> dict[PosedImage, Path]:
    """Returns each image's file, if `find_image` finds it. Data sets list some that they omit."""
    files = {
        posed_image: file for posed_image in posed_images if (file := find_image(posed_image.image))
    }
    check_enough_images(
        len(files), len(posed_images), f", such as {posed_images[0].image}" if not files else ""
    )
    return files


def _infer_aspect(posed_image: PosedImage) -> float:
    """Returns the width over height that the intrinsics imply for square pixels."""
    return posed_image.intrinsics[1, 1] / posed_image.intrinsics[0, 0]


def check_enough_images(found_count: int, listed_count: int, detail: str = "") -> None:
    """Raises CaviaError, ending in `detail`, if under half of the listed images were found."""
    if found_count < listed_count / 2:
        raise CaviaError(
            f"{listed_count - found_count} of its {listed_count} images are missing{detail}."
        )


def list_image_directories(scene: Path) -> list[Path]:
    """Returns images/ and its downscaled copies in the directory `scene`, or else `scene`."""
    directories = (scene / name for name in ("images", *DOWNSCALED_DIRECTORY_NAMES))
    return list(filter(Path.is_dir, directories)) or [scene]


def make_image_finder(scene: Path, names: Sequence[str]) -> Callable[[str], Path | None]:
    """Returns a function from an image's path, relative to `scene`, to its file or None.

    It searches whichever of images/ and its downscaled copies has the most of `names`, and prefers
    the largest.
    """

    def make_finder(directory: str) -> Callable[[str], Path | None]:
        def find_image(name: str) -> Path | None:
            parts = [directory if part == "images" else part for part in Path(name).parts]
            file = scene.joinpath(*parts)
            # NeRF's files leave the suffix out, and smaller copies may be of another type.
            alternatives = (file.with_suffix(suffix) for suffix in IMAGE_SUFFIXES if parts)
            return file if file.is_file() else next(filter(Path.is_file, alternatives), None)

        return find_image

    copies = [name for name in DOWNSCALED_DIRECTORY_NAMES if (scene / name).is_dir()]
    finders = map(make_finder, ["images", *copies])
    return max(finders, key=lambda finder: sum(bool(finder(name)) for name in names))
