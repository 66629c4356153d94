"""Keypoint matchers, whose correspondences are not yet geometrically verified."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cavia_jax.cameras import epipolar
from cavia_jax.io.hub import load_processor_and_network


class Matches(NamedTuple):
    """Corresponding points in two frames."""

    points: np.ndarray  # [2, N, 2] in pixels, the first pixel's centre at 0.5
    keypoint_count: int  # found in the first frame


Matcher = Callable[[np.ndarray, np.ndarray], Matches]


def load_matcher(name: str) -> Matcher:
    """Returns the matcher `name`: "sift", or the hub name or path of a SuperGlue or LightGlue."""
    return match_sift if name.lower() == "sift" else _load_learned_matcher(name)


def match_sift(first: np.ndarray, second: np.ndarray) -> Matches:
    """Matches SIFT features between the uint8 frames `first` and `second` [H, W, 3]."""
    features = epipolar.find_features(first)
    points = epipolar.find_candidate_matches(features, epipolar.find_features(second))
    return Matches(points, len(np.unique(features.points, axis=0)))


def _load_learned_matcher(name: str) -> Matcher:
    processor, model = load_processor_and_network(name, "AutoModelForKeypointMatching")
    import torch

    if model.config.model_type == "superglue":
        # The settings of SuperGlue's own evaluation. transformers' defaults accept every match.
        model.config.update({"matching_threshold": 0.2, "sinkhorn_iterations": 20})
        model.keypoint_detector.keypoint_decoder.max_keypoints = 1024

    def match_frames(first: np.ndarray, second: np.ndarray) -> Matches:
        with torch.inference_mode():
            output = model(**processor([first, second], return_tensors="pt"))
        # The processor's post-processing would truncate the coordinates to whole pixels.
        input_size = [processor.size["width"], processor.size["height"]]
        points = (output.keypoints[0].numpy() + 0.5 / np.array(input_size)) * first.shape[1::-1]
        valid_mask = output.mask[0].numpy() > 0
        match_indices = output.matches[0, 0].numpy().astype(int)
        matched = np.flatnonzero(valid_mask[0] & (match_indices >= 0))
        matched = matched[valid_mask[1, match_indices[matched]]]
        return Matches(
            np.stack([points[0, matched], points[1, match_indices[matched]]]), valid_mask[0].sum()
        )

    return match_frames
