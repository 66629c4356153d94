"""Estimates cameras from images with COLMAP's structure from motion. Needs the `colmap` extra."""

import contextlib
import tempfile
import zlib  # noqa: F401 - loaded after pycolmap's own copy, writing a PNG aborts
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cavia_jax.cameras.files.posed_images import to_homogeneous
from cavia_jax.cameras.path import Cameras, pinhole
from cavia_jax.errors import CaviaError, require_extra

FOCAL_GUESS = 1.2  # times the longer side
MAX_MATCHES = 65536  # the paper's appendix C
# COLMAP's own 16° and 1.5° suit photo collections. Neighbouring video frames are much closer.
INITIAL_ANGLES = (1.0, 4.0, 16.0, 2.0, 8.0)  # degrees; successive attempts cycle through them
TRIANGULATION_ANGLE = 0.1
MAX_ERROR_RATIO = 1.1  # two models whose errors are within this factor agree

Frames = Sequence[np.ndarray] | np.ndarray


@dataclass(frozen=True, eq=False)
class SparseReconstruction:
    """COLMAP's model with the most frames, then the lowest error, in arbitrary coordinates."""

    registered: np.ndarray  # bool [F]
    cameras: Cameras | None = None  # of the registered frames in order; None if there are none
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    error: float = np.nan  # the mean reprojection error in pixels


def require_colmap() -> None:
    """Raises CaviaError unless pycolmap is installed."""
    require_extra("colmap", "pycolmap")


def estimate_cameras(
    frames: Frames,
    intrinsics: np.ndarray | None = None,
    *,
    free_focal: bool = False,
    one_camera: bool = True,
    ignore_masks: Frames | None = None,
    sequential: bool = False,
    use_global_mapper: bool = False,
    max_features: int = 8192,
    match_error: float = 4.0,
    attempt_count: int = 3,
    seed: int = 0,
    threads: int = 1,
) -> SparseReconstruction:
    """Registers frames. The same arguments give the same result, with any number of threads.

    Args:
        frames: uint8 [H, W, 3] each.
        intrinsics: [3, 3] or [F, 3, 3], in fractions of the width and height. Without them,
            the focal length is `FOCAL_GUESS` times the longer side.
        free_focal: let COLMAP refine the focal length.
        one_camera: frames of equal size and intrinsics share a camera. Photos should not.
        ignore_masks: bool [H, W] each, true where no feature is to be taken.
        sequential: match frames 1, 2, 4, ... apart, and not every pair.
        use_global_mapper: run COLMAP's global mapper, once. On a video whose focal length is
            unknown, it is more reliable and faster than several incremental attempts.
        max_features: the approximate maximum number of features per frame.
        match_error: the maximum epipolar error of a match, in pixels. At COLMAP's 4, nearby
            frames of a small video are all classified as planar, which has two solutions.
        attempt_count: the maximum number of mapper runs, each from another initial pair. A bad
            pair can give inverted depth, so runs continue until two complete models agree.
        seed: seeds RANSAC and the mapper.
        threads: the number of threads for feature extraction and matching.
    """
    require_colmap()
    import pycolmap

    calibrations = _get_pixel_calibrations(frames, intrinsics)
    frame_sizes = [frame.shape[:2] for frame in frames]
    if ignore_masks is not None and [mask.shape for mask in ignore_masks] != frame_sizes:
        raise CaviaError("There must be one mask for each frame, of the frame's size.")
    reconstructions = [SparseReconstruction(np.zeros(len(frames), bool))]
    if len(frames) < 2:
        return reconstructions[0]
    with _silence_colmap(), tempfile.TemporaryDirectory(prefix="cavia-sfm-") as temporary_directory:
        directory = Path(temporary_directory)
        database = directory / "database.db"
        names = [f"{index:06d}.bmp" for index in range(len(frames))]
        for index, name in enumerate(names):
            Image.fromarray(frames[index]).save(directory / name)
            if ignore_masks is not None:
                feature_mask = np.uint8(255) * (ignore_masks[index] == 0)
                Image.fromarray(feature_mask).save(directory / f"{name}.png")
        _write_database(
            database, names, calibrations, one_camera, intrinsics is not None, free_focal
        )
        pycolmap.extract_features(
            database,
            directory,
            names,
            reader_options={} if ignore_masks is None else {"mask_path": directory},
            extraction_options={"num_threads": threads, "sift": {"max_num_features": max_features}},
            device=pycolmap.Device.cpu,
        )
        match_features = pycolmap.match_sequential if sequential else pycolmap.match_exhaustive
        match_features(
            database,
            matching_options={"num_threads": threads, "max_num_matches": MAX_MATCHES},
            verification_options={"ransac": {"random_seed": seed, "max_error": match_error}},
            device=pycolmap.Device.cpu,
        )
        for attempt in range(1 if use_global_mapper else attempt_count):
            if use_global_mapper:
                models = _run_global_mapper(database, free_focal, seed)
            else:
                options = _make_mapper_options(frames, free_focal, seed, attempt)
                models = pycolmap.incremental_mapping(database, directory, directory, options)
            reconstructions += [_convert_model(model, len(frames)) for model in models.values()]
            reconstructions.sort(
                key=lambda reconstruction: (-reconstruction.registered.sum(), reconstruction.error)
            )
            complete_errors = [
                reconstruction.error
                for reconstruction in reconstructions
                if reconstruction.registered.all()
            ]
            if (
                len(complete_errors) > 1
                and complete_errors[1] <= MAX_ERROR_RATIO * complete_errors[0]
            ):
                break
    return reconstructions[0]


@contextlib.contextmanager
def _silence_colmap() -> Iterator[None]:
    """Disables COLMAP's non-fatal logging until the block exits."""
    import pycolmap

    previous_level = pycolmap.logging.minloglevel
    pycolmap.logging.minloglevel = pycolmap.logging.FATAL
    try:
        yield
    finally:
        pycolmap.logging.minloglevel = previous_level


def _get_pixel_calibrations(
    frames: Frames, intrinsics: np.ndarray | None
) -> list[tuple[float, ...]]:
    """Returns (width, height, fx, fy, cx, cy) in pixels for each of `frames`."""
    if any(frame.dtype != np.uint8 or frame.shape[2:] != (3,) for frame in frames):
        raise CaviaError("Frames must be uint8 [H, W, 3].")
    sizes = np.reshape([frame.shape[1::-1] for frame in frames], (-1, 2))
    if intrinsics is None:
        intrinsics = pinhole(*(FOCAL_GUESS * sizes.max(axis=1) / sizes.T))
    if np.shape(intrinsics) not in ((3, 3), (len(frames), 3, 3)):
        raise CaviaError(f"intrinsics must be [3, 3] or [{len(frames)}, 3, 3].")
    fractions = np.asarray(intrinsics)[..., [0, 1, 0, 1], [0, 1, 2, 2]]
    # Rounded, so that noise in a file's last digits does not split one camera into many.
    return list(map(tuple, np.hstack([sizes, fractions * np.tile(sizes, 2)]).round(3).tolist()))


def _write_database(
    database: Path,
    names: Sequence[str],
    calibrations: Sequence[tuple[float, ...]],
    one_camera: bool,
    has_intrinsics: bool,
    free_focal: bool,
) -> None:
    """Writes the images `names` and their `calibrations` to `database`, in order.

    If the feature extractor wrote them, their ids would depend on its threads.
    """
    import pycolmap

    cameras_and_rigs: dict[object, tuple[Any, int]] = {}
    with pycolmap.Database.open(database) as connection:
        for name, calibration in zip(names, calibrations, strict=True):
            key = calibration if one_camera else name
            if key not in cameras_and_rigs:
                width, height, *values = calibration
                camera = pycolmap.Camera(
                    model="PINHOLE" if has_intrinsics else "SIMPLE_PINHOLE",
                    width=int(width),
                    height=int(height),
                    params=values if has_intrinsics else values[1:],
                    has_prior_focal_length=has_intrinsics or not free_focal,
                )
                camera.camera_id = connection.write_camera(camera)
                rig = pycolmap.Rig()
                rig.add_ref_sensor(camera.sensor_id)
                cameras_and_rigs[key] = camera, connection.write_rig(rig)
            camera, rig_id = cameras_and_rigs[key]
            image = pycolmap.Image(name=name, camera_id=camera.camera_id)
            image.image_id = connection.write_image(image)
            frame = pycolmap.Frame(rig_id=rig_id)
            frame.add_data_id(image.data_id)
            connection.write_frame(frame)


def _make_mapper_options(
    frames: Frames, free_focal: bool, seed: int, attempt: int
) -> dict[str, Any]:
    """Returns the incremental mapper's options for attempt number `attempt`."""
    return {
        "random_seed": seed + attempt,
        "num_threads": 1,  # sums taken in another order would change the result
        "extract_colors": False,
        "min_model_size": min(len(frames), 10),
        "ba_refine_focal_length": free_focal,
        "mapper": {
            "abs_pose_refine_focal_length": free_focal,
            "init_min_tri_angle": INITIAL_ANGLES[attempt % len(INITIAL_ANGLES)],
            # In a small image, COLMAP's 4 pixels admit a wrong initial pair.
            "init_max_error": float(np.clip(max(frames[0].shape) / 170, 1.5, 4)),
            "init_max_forward_motion": 1.0,  # a walk straight ahead is the commonest path
            "filter_min_tri_angle": TRIANGULATION_ANGLE,
        },
        "triangulation": {
            "min_angle": TRIANGULATION_ANGLE,
            "ignore_two_view_tracks": len(frames) > 3,
        },
    }


def _run_global_mapper(database: Path, free_focal: bool, seed: int) -> dict[int, Any]:
    """Runs COLMAP's global mapper on `database`, and returns its models by index."""
    import pycolmap

    if free_focal:  # from a wrong focal length, the mapper converges to inverted depth
        pycolmap.calibrate_view_graph(database, {"random_seed": seed})
    mapper = {
        "min_tri_angle_deg": TRIANGULATION_ANGLE,
        "bundle_adjustment": {"refine_focal_length": free_focal},
    }
    options = {"random_seed": seed, "num_threads": 1, "mapper": mapper}
    return pycolmap.global_mapping(database, database.parent, database.parent, options)


def _convert_model(model: Any, frame_count: int) -> SparseReconstruction:
    """Converts the pycolmap `model` of `frame_count` input frames."""
    images = sorted(map(model.image, model.reg_image_ids()), key=lambda image: image.name)
    world_to_camera = to_homogeneous(
        np.array([image.cam_from_world().matrix() for image in images])
    )
    intrinsics = [
        image.camera.calibration_matrix() / [[image.camera.width], [image.camera.height], [1]]
        for image in images
    ]
    return SparseReconstruction(
        np.isin(np.arange(frame_count), [int(Path(image.name).stem) for image in images]),
        Cameras(np.linalg.inv(world_to_camera), intrinsics),
        np.reshape([point.xyz for _, point in sorted(model.points3D.items())], (-1, 3)),
        model.compute_mean_reprojection_error(),
    )
