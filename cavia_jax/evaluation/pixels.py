"""Metrics of uint8 frames [..., H, W, 3]. PSNR and SSIM give one value for each frame."""

import numpy as np

ROUNDING_ERROR = 1 / 12  # the mean squared error of 8-bit pixels, which caps PSNR at 59 dB
SSIM_WINDOW = 11
SSIM_SIGMA = 1.5
SSIM_CONSTANTS = (0.01**2, 0.03**2)  # for values from 0 to 1


def compute_psnr(
    frames: np.ndarray, reference: np.ndarray, valid_mask: np.ndarray | None = None
) -> np.ndarray:
    """Returns the PSNR [...] of `frames` against `reference`, in dB.

    A bool `valid_mask` [..., H, W] selects the pixels. A frame with none selected gives NaN.
    """
    errors = np.square(np.subtract(frames, reference, dtype=np.float32)).mean(-1)
    valid_mask = np.broadcast_to(True if valid_mask is None else valid_mask, errors.shape)
    with np.errstate(invalid="ignore"):
        mean = errors.sum((-2, -1), np.float64, where=valid_mask) / valid_mask.sum((-2, -1))
    return 10 * np.log10(255**2 / np.maximum(mean, ROUNDING_ERROR))


def compute_detail(frames: np.ndarray, valid_mask: np.ndarray | None = None) -> float:
    """Returns the mean absolute difference between neighbouring pixels of all `frames`.

    With a bool `valid_mask` [..., H, W], a pair counts only if both pixels are valid.
    """
    values = frames.astype(np.float32)
    valid_mask = np.broadcast_to(True if valid_mask is None else valid_mask, frames.shape[:-1])
    horizontal = np.abs(np.diff(values, axis=-2))[valid_mask[..., 1:] & valid_mask[..., :-1]]
    vertical = np.abs(np.diff(values, axis=-3))[valid_mask[..., 1:, :] & valid_mask[..., :-1, :]]
    return float(
        (horizontal.sum(dtype=float) + vertical.sum(dtype=float))
        / max(horizontal.size + vertical.size, 1)
    )


def compute_detail_ratio(frames: np.ndarray, reference: np.ndarray) -> float:
    """Returns the detail of `frames` divided by that of `reference`, or NaN if that is blank.

    Blur, which PSNR rewards, gives a ratio below 1.
    """
    return compute_detail(frames) / (compute_detail(reference) or np.nan)


def compute_ssim(frames: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns Wang et al.'s SSIM [...] of `frames` against `reference`, averaged over channels.

    Only Gaussian windows wholly inside the frame count, so a frame smaller than one gives NaN.
    """
    frames, reference = np.broadcast_arrays(frames, reference)
    values = np.full(frames.shape[:-3], np.nan)
    if min(frames.shape[-3:-1]) >= SSIM_WINDOW:
        for index in np.ndindex(values.shape):
            values[index] = _compute_frame_ssim(frames[index] / 255, reference[index] / 255)
    return values


def _compute_frame_ssim(x: np.ndarray, y: np.ndarray) -> float:
    import cv2

    def blur(image: np.ndarray) -> np.ndarray:
        border = SSIM_WINDOW // 2
        return cv2.GaussianBlur(image, (SSIM_WINDOW,) * 2, SSIM_SIGMA)[
            border:-border, border:-border
        ]

    mean_x, mean_y = blur(x), blur(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = blur(x * y) - product, blur(x * x + y * y) - squares
    c1, c2 = SSIM_CONSTANTS
    return np.mean((2 * product + c1) * (2 * covariance + c2) / (squares + c1) / (variances + c2))
