"""Measurements for the filters, of an asset's surface and of small renders from fixed cameras."""

import itertools

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, QhullError

# Cells along the longest side. Parts under 1/32 of it apart are joined, and over 1/16 are not.
GRID_RESOLUTION = 32
SURFACE_SAMPLES = 200_000
MIN_OBJECT_FRACTION = 0.05  # of the occupied cells; smaller parts are sparks, eyes or crumbs
MIN_PIXEL_CHANGE = 25  # of 255, well over the renderer's noise
FRAME_GAP = 4  # frames


def compute_convex_hull(vertices: np.ndarray) -> np.ndarray:
    """Returns the `vertices` [N, 3] on the convex hull, or all of them if they are coplanar."""
    try:
        return vertices[ConvexHull(vertices).vertices]
    except QhullError:  # flat
        return vertices


def count_objects(vertices: np.ndarray, triangles: np.ndarray) -> int:
    """Counts the large, spatially separate parts of a surface, regardless of its meshes.

    `vertices` is [N, 3], and `triangles` [T, 3] indexes it.
    """
    cell_size = np.ptp(vertices, axis=0).max() / GRID_RESOLUTION
    corners = (vertices[triangles] - vertices.min(0)) / cell_size
    edges = corners - np.roll(corners, 1, axis=1)
    # Weight by perimeter too, or a thin pole would get too few samples to connect two parts.
    weights = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=-1)
    weights += np.linalg.norm(edges, axis=-1).sum(1)
    rng = np.random.default_rng(0)
    triangle_indices = rng.choice(len(corners), SURFACE_SAMPLES, p=weights / weights.sum())
    points = np.einsum(
        "nc,ncx->nx", rng.dirichlet([1, 1, 1], SURFACE_SAMPLES), corners[triangle_indices]
    )

    occupied = np.zeros((GRID_RESOLUTION + 1,) * 3, bool)
    occupied[*points.astype(int).T] = True
    # What is inside a closed shell belongs to it.
    labels, _ = ndimage.label(ndimage.binary_fill_holes(occupied), np.ones((3, 3, 3)))
    return int((np.bincount(labels[occupied]) >= MIN_OBJECT_FRACTION * occupied.sum()).sum())


def get_silhouettes(images: np.ndarray) -> np.ndarray:
    """Returns where the uint8 RGBA `images` [..., H, W, 4] are opaque, as bool [..., H, W]."""
    return images[..., 3] > 127


def touches_edge(images: np.ndarray) -> bool:
    """Returns whether any silhouette in the RGBA `images` reaches the border."""
    masks = get_silhouettes(images)
    return bool(masks[..., [0, -1], :].any() or masks[..., [0, -1]].any())


def compute_max_jump(videos: np.ndarray) -> float:
    """Returns the largest silhouette motion between frames of `videos` [V, F, H, W, 4].

    That is the mean distance of its pixels from the adjacent frame's silhouette, as a fraction of
    the shorter side. Unlike overlap, it stays small for a small step of a thin limb.
    """

    def compute_distance(mask: np.ndarray, other_mask: np.ndarray) -> float:
        distances = cv2.distanceTransform(
            (~other_mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
        )
        return min(1.0, float(distances[mask].mean()) / min(mask.shape)) if mask.any() else 0.0

    pairs = [pair for video in get_silhouettes(videos) for pair in itertools.pairwise(video)]
    return max(max(compute_distance(a, b), compute_distance(b, a)) for a, b in pairs)


def composite_on_gray(images: np.ndarray) -> np.ndarray:
    """Returns RGBA `images` over grey, which contrasts with both dark and light objects.

    The result is float [..., 3], from 0 to 255.
    """
    alpha = images[..., 3:] / np.float32(255)
    return alpha * images[..., :3] + (1 - alpha) * 128


def get_frame_pairs(videos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the earlier and later frames of `videos`, FRAME_GAP apart, as [V, N, H, W, 4]."""
    gap = min(FRAME_GAP, videos.shape[1] - 1)
    return videos[:, :-gap], videos[:, gap:]


def compute_changed_fraction(videos: np.ndarray) -> float:
    """Returns the fraction of object pixels that change over FRAME_GAP, in the most active view."""
    earlier, later = get_frame_pairs(videos)
    changed = (
        np.abs(composite_on_gray(earlier) - composite_on_gray(later)).max(-1) > MIN_PIXEL_CHANGE
    )
    covered = get_silhouettes(earlier) | get_silhouettes(later) | changed
    return float((changed.sum((1, 2, 3)) / covered.sum((1, 2, 3)).clip(1)).max())
