"""Scores videos of synthetic scenes against ray-traced ground truth.

A scene's first frame does not determine which ball slides, in which direction, or which one hops. A
model has to choose, and its views can agree only if they exchange information. The chosen motion is
identified by rendering every candidate.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array
from tqdm import tqdm

from cavia_jax.cameras import Cameras
from cavia_jax.data.synthetic import SyntheticScene, render_scene
from cavia_jax.data.synthetic.held_out import RenderedScene
from cavia_jax.data.synthetic.scene import BALL_COUNT, SINGLE_BALL_SLIDE
from cavia_jax.evaluation import pixels
from cavia_jax.evaluation.intervals import Estimate, estimate_by_bootstrap
from cavia_jax.multiview.pipeline import Pipeline

SAMPLES_PER_SCENE = 2  # agreement within a sample is compared with that between samples


SLIDE_DISTANCE, HOP_HEIGHT = 0.375, 0.425  # the middle of the scenes' ranges
_HEADINGS = np.arange(8) * np.pi / 4
# The slide along x and z, and the hop. Rest comes first, so that it wins for a hidden ball.
CANDIDATE_MOTIONS = np.array(
    [
        (0, 0, 0),
        (0, 0, HOP_HEIGHT),
        *(
            (SLIDE_DISTANCE * np.cos(heading), SLIDE_DISTANCE * np.sin(heading), 0)
            for heading in _HEADINGS
        ),
    ],
    np.float32,
)


@dataclass(frozen=True)
class SceneVideos:
    """Uint8 `videos` [scene, sample, V, F, H, W, 3], with the scenes `examples` that they show."""

    videos: np.ndarray
    examples: list[RenderedScene]

    @classmethod
    def from_pipeline(
        cls, pipeline: Pipeline, examples: list[RenderedScene], title: str = ""
    ) -> Self:
        """Generates videos of `examples` with `pipeline`, using the same seeds for every model.

        A non-empty `title` shows a progress bar.
        """
        videos = np.empty((len(examples), SAMPLES_PER_SCENE, *examples[0].frames.shape), np.uint8)
        for scene_index, example in enumerate(
            tqdm(examples, title, unit="scene", disable=not title)
        ):
            for sample_index in range(SAMPLES_PER_SCENE):
                image = example.frames[0, 0]
                seed = SAMPLES_PER_SCENE * scene_index + sample_index
                videos[scene_index, sample_index] = pipeline(
                    image, example.cameras, seed=seed, normalize=False
                ).frames
        return cls(videos, examples)

    @classmethod
    def from_first_frame(cls, examples: list[RenderedScene]) -> Self:
        """Returns the baseline that repeats the first frame of each of `examples`."""
        ground_truth = np.stack([example.frames[None] for example in examples])
        return cls(np.broadcast_to(ground_truth[:, :, :, :1], ground_truth.shape), examples)

    @classmethod
    def from_ray_tracer(cls, examples: list[RenderedScene]) -> Self:
        """Returns a perfect model's output: `examples` with their own and with other motions."""

        def render_other_motion(example: RenderedScene, other: SyntheticScene) -> np.ndarray:
            other_motions = np.roll(
                np.column_stack([other.slide, other.hop])[:BALL_COUNT], 1, axis=0
            )
            return _render_views(example, [other_motions] * len(example.cameras))

        videos = [
            (example.frames, render_other_motion(example, examples[scene_index - 1].scene))
            for scene_index, example in enumerate(examples)
        ]
        return cls(np.array(videos), examples)

    @cached_property
    def motions(self) -> np.ndarray:
        """The motion that each video shows, as [scene, sample, V, ball, 3]."""
        pairs = zip(self.examples, self.videos, strict=True)
        return np.stack(
            [classify_motions(example.scene, example.cameras, videos) for example, videos in pairs]
        )

    def estimate_agreement(self) -> Estimate:
        """Estimates how often two views show the same motion; see `estimate_motion_agreement`."""
        return estimate_motion_agreement(self.motions)

    def compute_pixel_scores(self) -> dict[str, np.ndarray]:
        """Returns "psnr", "psnr_on_shapes", "detail" and "ssim", each indexed first by scene.

        The first frame is the model's input, and is excluded.
        """
        ground_truth = np.stack([example.frames[None, :, 1:] for example in self.examples])
        shape_mask = np.stack([example.shape_mask[None, :, 1:] for example in self.examples])
        videos = self.videos[:, :, :, 1:]
        return {
            "psnr": pixels.compute_psnr(videos, ground_truth),
            "psnr_on_shapes": pixels.compute_psnr(videos, ground_truth, shape_mask),
            "detail": np.array(list(map(pixels.compute_detail_ratio, videos, ground_truth))),
            "ssim": pixels.compute_ssim(videos, ground_truth),
        }

    def compute_matched_motion_psnr(self) -> np.ndarray:
        """Returns PSNR [scene, sample, V, F - 1] against renders with each video's own motion."""
        pairs = zip(self.examples, self.motions, strict=True)
        matched = [
            [_render_views(example, motions) for motions in samples] for example, samples in pairs
        ]
        return pixels.compute_psnr(self.videos, np.array(matched))[..., 1:]


def _render_views(example: RenderedScene, motions: Iterable[np.ndarray]) -> np.ndarray:
    """Renders each view of `example` with its own entry [ball, 3] of `motions`."""
    views = zip(motions, example.cameras, strict=True)
    height, width = example.frames.shape[2:4]
    return np.stack([render_motions(example.scene, *view, (height, width)) for view in views])


def classify_motions(
    scene: SyntheticScene, cameras: Sequence[Cameras], videos: np.ndarray
) -> np.ndarray:
    """Returns the candidate motion [S, V, ball, 3] that best explains each ball in `videos`.

    `videos` [S, V, F, H, W, 3] are S samples of `scene`, seen from the V paths `cameras`.
    """
    motions = CANDIDATE_MOTIONS * (
        SINGLE_BALL_SLIDE / SLIDE_DISTANCE if len(scene.radius) == 1 else 1
    )
    poses = np.stack([view.camera_to_world for view in cameras], dtype=np.float32)
    intrinsics = np.stack([view.intrinsics for view in cameras], dtype=np.float32)
    return motions[
        np.asarray(_compute_motion_errors(scene, motions, poses, intrinsics, videos)).argmin(-1)
    ]


def render_motions(
    scene: SyntheticScene, motions: np.ndarray, view: Cameras, size: tuple[int, int]
) -> np.ndarray:
    """Renders `scene` along `view` at `size`, with its balls moving by `motions` [ball, 3]."""
    padded = np.pad(motions, [(0, len(scene.radius) - len(motions)), (0, 0)])
    moved = scene._replace(slide=jnp.asarray(padded[:, :2]), hop=jnp.asarray(padded[:, 2]))
    return np.asarray(render_scene(moved, view.camera_to_world, view.intrinsics, size))


@jax.jit
def _compute_motion_errors(
    scene: SyntheticScene, motions: Array, poses: Array, intrinsics: Array, videos: Array
) -> Array:
    """Returns the squared error [S, V, ball, motion] of `videos` against each candidate motion."""
    shape_count = len(scene.radius)

    def compute_error(motion: Array) -> Array:
        moved = scene._replace(slide=motion[:, :2], hop=motion[:, 2], spin=jnp.zeros(shape_count))
        rendered = render_scene(moved, poses, intrinsics, videos.shape[-3:-1]).astype(jnp.float32)
        return rearrange(jnp.square(rendered - videos), "s v ... -> s v (...)").sum(-1)

    # One ball moves at a time.
    candidates = jnp.einsum("bs,mx->bmsx", jnp.eye(shape_count)[:BALL_COUNT], motions)
    errors = jax.lax.map(compute_error, candidates.reshape(-1, shape_count, 3))
    return rearrange(errors, "(ball motion) s v -> s v ball motion", motion=len(motions))


def estimate_motion_agreement(motions: np.ndarray) -> Estimate:
    """Estimates agreement in percent, from `motions` [scene, 2 samples, 2 views, ball, 3].

    100 means that a sample's views show the same motion, and 0 that they are no more alike than
    views of separate samples. So neither static nor blurred balls raise the score.
    """
    first, second = motions[:, :, 0], motions[:, :, 1]
    within, across = (
        np.linalg.norm(first - other, axis=-1).sum((1, 2)) for other in (second, second[:, ::-1])
    )

    def compute_agreement(scene_indices: np.ndarray) -> float:
        across_total = across[scene_indices].sum()
        return 100 * (1 - within[scene_indices].sum() / across_total) if across_total else 0.0

    return estimate_by_bootstrap(compute_agreement, len(motions))
