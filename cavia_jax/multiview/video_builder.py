"""Assembles a request's videos window by window, and gives each window its inputs."""

from typing import Any

import numpy as np

from cavia_jax.cameras.warp import get_default_depth
from cavia_jax.multiview.conditioning import ConditioningInputs, GivenFrames, PosedImages
from cavia_jax.multiview.photo_depths import select_cameras
from cavia_jax.multiview.request import Request

Sample = tuple[tuple[Any, ...], np.ndarray]  # the inputs and noise of `generate_frames`, unbatched


class VideoBuilder:
    """The `frames` of one `request`, of which those in `known_mask` are given or generated."""

    def __init__(self, request: Request) -> None:
        self.request = request
        shape = len(request.cameras), request.windows.frames
        self.frames = np.zeros((*shape, *request.image.shape), np.uint8)
        self.known_mask = np.zeros(shape, bool)
        if request.given_frames:  # as in training, every view's first frame is then given too
            self.frames[:, 0], self.known_mask[:, 0] = request.image, True
        for key, frame in request.given_frames.items():
            self.frames[key], self.known_mask[key] = frame, True

    def make_samples(self, start: int) -> list[Sample]:
        """Returns the window at frame `start`, as one sample or as one for each view."""
        request, windows = self.request, self.request.windows
        indices = windows.get_frame_indices(start)
        paths = windows.get_paths(request.cameras, start)
        poses = np.stack([path.camera_to_world for path in paths], dtype=np.float32)
        intrinsics = np.stack([path.intrinsics for path in paths], dtype=np.float32)
        maps = {
            name: values[:, indices] if values.shape[1] > 1 else values
            for name, values in request.inputs.items()
        }
        noise = request.get_noise(start)
        is_long = len(windows.starts) > 1

        given: Any = None
        if request.given_frames or (is_long and not windows.separates_views):
            given = GivenFrames(self.frames[:, indices], self.known_mask[:, indices])  # type: ignore[arg-type]
        uses_photo = windows.continuation == "photo"
        sources = self._make_warp_sources() if uses_photo and given else None

        def make_sample(views: slice) -> Sample:
            image = self.frames[views][0, start] if start and not uses_photo else request.image
            view_maps = {name: x[views] if len(x) > 1 else x for name, x in maps.items()}
            arrays: Any = image, poses[views], intrinsics[views], view_maps, request.depth
            inputs = ConditioningInputs(*arrays)._replace(given=given, warp_sources=sources)
            return (inputs, np.float32(request.cond_aug), request.image_noise), noise[views]

        if windows.separates_views:
            return [make_sample(slice(view, view + 1)) for view in range(len(paths))]
        return [make_sample(slice(None))]

    def add_window(self, start: int, samples: np.ndarray) -> None:
        """Takes the frames not yet known from the generated `samples` [N, V / N, F, H, W, 3]."""
        span = np.s_[:, start : start + self.request.windows.length]
        new_mask = ~self.known_mask[span]
        window_frames = samples.reshape(-1, *samples.shape[2:])[:, : new_mask.shape[1]]
        self.frames[span][new_mask] = window_frames[new_mask]
        self.known_mask[span] = True

    def _make_warp_sources(self) -> PosedImages:
        """Returns the request's image, and those of its given frames that have a depth map."""
        request = self.request
        depth = request.depth
        depth = get_default_depth(*request.image.shape[:2]) if depth is None else depth
        keys = list(request.photo_depths)
        cameras = select_cameras(request.cameras, keys)
        intrinsics = [[path.intrinsics[0], *cameras.intrinsics[1:]] for path in request.cameras]
        arrays: Any = (
            np.stack([request.image, *(request.given_frames[key] for key in keys)]),
            np.stack([depth, *request.photo_depths.values()]),
            cameras.camera_to_world.astype(np.float32),
            np.array(intrinsics, np.float32),
        )
        return PosedImages(*arrays)
