"""Resizes frames. Each measurement uses a fixed size, so its thresholds suit any resolution."""

import cv2
import numpy as np


def resize_short_side(frame: np.ndarray, short_side: float) -> np.ndarray:
    scale = short_side / min(frame.shape[:2])
    size = [round(side * scale) for side in frame.shape[1::-1]]
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def resize_to_gray(frame: np.ndarray, short_side: int) -> np.ndarray:
    return resize_short_side(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), short_side)


def compute_texture_mask(image: np.ndarray) -> np.ndarray:
    """Returns where the greyscale `image` has enough contrast for optical flow to be reliable."""
    smooth = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 1)
    return cv2.blur(np.hypot(*np.gradient(smooth)), (7, 7)) > 1  # grey levels per pixel
