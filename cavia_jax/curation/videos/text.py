"""Measures the fraction of a frame that text covers, with RapidOCR.

Its detector also fires on fur, leaves and kites, and its recogniser supports only some scripts. So
a detection counts if it is recognised, is shaped like a line, or is stationary in the frame.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from cavia_jax.curation.videos.images import resize_short_side

MAX_AREA = 1e-4  # the paper's
SAMPLE_INTERVAL_SECONDS = 0.75  # between sampled frames; a subtitle is shown for longer
MIN_SHORT_SIDE = 480  # smaller frames are enlarged for the detector
MIN_RECOGNITION_SCORE = 0.9
MIN_CHARACTER_COUNT = 2
MIN_DETECTION_SCORE = 0.6
MIN_LINE_ASPECT = 3  # width / height
MIN_OVERLAY_IOU = 0.7  # with a box in an earlier frame
MAX_OVERLAY_HEIGHT = 0.15  # as a fraction of the shorter side


class Box(NamedTuple):
    """An axis-aligned rectangle, in pixels."""

    x: int
    y: int
    width: int
    height: int

    def compute_iou(self, other: "Box") -> float:
        width = min(self.x + self.width, other.x + other.width) - max(self.x, other.x)
        height = min(self.y + self.height, other.y + other.height) - max(self.y, other.y)
        intersection = max(0, width) * max(0, height)
        return intersection / (self.width * self.height + other.width * other.height - intersection)


def measure_text_area(
    frames: Sequence[np.ndarray], times: Sequence[float], threads: int = 1
) -> float:
    """Returns the largest fraction that text covers in a sample of `frames`.

    `times` are in seconds. It stops at the first frame over `MAX_AREA`.
    """
    engine = _load_ocr_engine(threads)
    max_fraction = 0.0
    previous_boxes: list[Box] = []
    count = min(len(frames), 1 + math.ceil((times[-1] - times[0]) / SAMPLE_INTERVAL_SECONDS))
    for index in np.linspace(0, len(frames) - 1, count).round().astype(int):
        side = max(MIN_SHORT_SIDE, min(frames[index].shape[:2]))
        image = cv2.cvtColor(resize_short_side(frames[index], side), cv2.COLOR_RGB2BGR)
        detections = list(_detect_text(engine, image))
        area = 0
        for box, score in detections:
            is_line = score >= MIN_DETECTION_SCORE and box.width >= MIN_LINE_ASPECT * box.height
            is_stationary = any(
                box.compute_iou(other) >= MIN_OVERLAY_IOU for other in previous_boxes
            )
            is_overlay = is_stationary and min(box.width, box.height) <= MAX_OVERLAY_HEIGHT * side
            if is_line or is_overlay or _is_readable(engine, image, box):
                area += box.width * box.height
        max_fraction = max(max_fraction, area / image[..., 0].size)
        if max_fraction > MAX_AREA:
            break
        previous_boxes += [box for box, _ in detections]
    return max_fraction


@functools.cache
def _load_ocr_engine(threads: int) -> Any:
    from rapidocr import RapidOCR

    settings = {
        "Global.log_level": "critical",
        "Global.use_cls": False,
        "Det.limit_side_len": MIN_SHORT_SIDE,
        "EngineConfig.onnxruntime.intra_op_num_threads": threads,
    }
    return RapidOCR(params=settings)


def _detect_text(engine: Any, image: np.ndarray) -> Iterator[tuple[Box, float]]:
    detections = engine(image, use_det=True, use_rec=False)
    if detections.boxes is not None:
        for corners, score in zip(detections.boxes, detections.scores, strict=True):
            yield Box(*cv2.boundingRect(corners.astype(np.float32))), score


def _is_readable(engine: Any, image: np.ndarray, box: Box) -> bool:
    crop = image[box.y : box.y + box.height, box.x : box.x + box.width]
    if box.height > 1.5 * box.width:  # vertical text
        crop = np.ascontiguousarray(np.rot90(crop))
    recognition = engine(crop, use_det=False, use_rec=True)
    if not recognition.txts:
        return False
    return (
        recognition.scores[0] >= MIN_RECOGNITION_SCORE
        and sum(map(str.isalnum, recognition.txts[0])) >= MIN_CHARACTER_COUNT
    )
