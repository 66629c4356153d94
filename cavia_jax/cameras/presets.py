"""Named camera moves, in units in which the pivot is at depth 3.

A preset is text: `orbit-left:30+dolly-in:0.5,pan-right`. A colon gives an amount, a plus joins
simultaneous moves, and a comma joins consecutive ones. With times, as in `orbit-left@0.4,arc-up@1`,
the parts are keyframes. `move`, `combine`, `chain` and `keyframed` write such text.
"""

import difflib
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cavia_jax.cameras.moves import CONTROLS, PIVOT_DEPTH, controls_to_camera
from cavia_jax.cameras.path import Cameras
from cavia_jax.errors import CaviaError

MAX_AMOUNT = 1000
MAX_MOVES = 64
COMBINED_FRACTION = 0.8  # of the default amounts: combined moves are smaller in training
DOLLY, ZOOM = CONTROLS.index("dolly"), CONTROLS.index("zoom")

# Maps a signed amount, times [F] from 0 to 1 and the pivot's distance to control values by name.
MotionFunction = Callable[[float, np.ndarray, float], dict[str, Any]]


class Move(NamedTuple):
    """A family of presets, such as pan-left and pan-right."""

    directions: tuple[str, ...]  # of a positive and a negative amount
    default: float
    unit: str
    motion: MotionFunction


def _make_linear_motion(control: str) -> MotionFunction:
    """Returns the motion that changes `control` linearly with time."""
    return lambda amount, time, _: {control: amount * time}


def _compute_dolly_zoom(amount: float, time: np.ndarray, distance: float) -> dict[str, Any]:
    """Dollies by `amount`, and zooms so that the plane at `distance` keeps its size."""
    if max(amount, 0) >= distance:
        raise CaviaError(f"A dolly zoom must stop short of the pivot, {PIVOT_DEPTH:g} units ahead.")
    return {"dolly": amount * time, "zoom": np.log2(1 - amount * time / distance)}


def _compute_spiral(amount: float, time: np.ndarray, _: float) -> dict[str, Any]:
    """Circles the optical axis once, widening to `amount` degrees while dollying in."""
    cos, sin, radius = np.cos(2 * np.pi * time), np.sin(2 * np.pi * time), abs(amount) * time
    return {"orbit": amount * time * cos, "arc": radius * sin, "dolly": radius / 25}


def _compute_figure_eight(amount: float, time: np.ndarray, _: float) -> dict[str, Any]:
    """Traces a figure of eight, `amount` degrees to each side."""
    angle = 2 * np.pi * time
    return {"orbit": amount * np.sin(angle), "arc": abs(amount) / 2 * np.sin(2 * angle)}


# The defaults stay within the range of the synthetic scenes' paths.
MOVES = {
    "static": Move((), 0, "", lambda *_: {}),
    "pan": Move(("right", "left"), 20, "degrees", _make_linear_motion("pan")),
    "tilt": Move(("up", "down"), 15, "degrees", _make_linear_motion("tilt")),
    "roll": Move(("right", "left"), 20, "degrees", _make_linear_motion("roll")),
    "truck": Move(("right", "left"), 1, "units", _make_linear_motion("truck")),
    "pedestal": Move(("up", "down"), 0.6, "units", _make_linear_motion("pedestal")),
    "dolly": Move(("in", "out"), 1, "units", _make_linear_motion("dolly")),
    "zoom": Move(("in", "out"), 1.5, "times", _make_linear_motion("zoom")),
    "dolly-zoom": Move(("in", "out"), 0.8, "units", _compute_dolly_zoom),
    "orbit": Move(("right", "left"), 20, "degrees", _make_linear_motion("orbit")),
    "arc": Move(("up", "down"), 15, "degrees", _make_linear_motion("arc")),
    "spiral": Move(("right", "left"), 15, "degrees", _compute_spiral),
    "figure-eight": Move(("right", "left"), 15, "degrees", _compute_figure_eight),
}
_DIRECTED_MOVES = {
    f"{name}-{direction}": (move_type, sign)
    for name, move_type in MOVES.items()
    for direction, sign in zip(move_type.directions, (1, -1), strict=False)
}
_MOVES_BY_NAME = _DIRECTED_MOVES | {name: (move_type, 1) for name, move_type in MOVES.items()}
PRESETS = ("static", *_DIRECTED_MOVES)

Segment = list[tuple[Move, float]]  # simultaneous moves, with their signed amounts


def move(name: str, amount: float) -> str:
    """Writes the preset for one move.

    Args:
        name: the move, such as "orbit-left".
        amount: in the move's unit: degrees, scene units or a zoom factor.

    Returns:
        Preset text, such as "orbit-left:30".
    """
    return f"{name}:{amount}"


def combine(*presets: str) -> str:
    """Writes the preset that makes several moves simultaneously.

    Args:
        *presets: single moves or combinations.

    Returns:
        Preset text, such as "orbit-left+dolly-in".

    Raises:
        CaviaError: if one of `presets` is a chain or has keyframes.
    """
    if any(re.search("[,@]", text) for text in presets):
        raise CaviaError("Combine single moves first, then chain or keyframe the combinations.")
    return "+".join(presets)


def chain(*presets: str) -> str:
    """Writes the preset that makes moves consecutively, each for an equal time.

    Args:
        *presets: single moves or combinations, in order.

    Returns:
        Preset text, such as "dolly-in,pan-right".
    """
    return ",".join(presets)


def keyframed(keys: Mapping[float, str]) -> str:
    """Writes the preset for a smooth path through keyframes.

    Args:
        keys: maps a time, above 0 and at most 1, to a move or combination. At that time the camera
            is where that preset alone would end.

    Returns:
        Preset text, such as "orbit-left@0.4,arc-up@1".

    Raises:
        CaviaError: if a value is a chain or has keyframes.
    """
    return chain(*(f"{combine(text)}@{time}" for time, text in sorted(keys.items())))


def starts_with_preset(text: str) -> bool:
    """Returns whether the first move in `text` is a known preset name."""
    return re.split("[:+,@]", text)[0].strip() in _MOVES_BY_NAME


def preset(text: str, frames: int) -> Cameras:
    """Returns the `frames` cameras that the preset `text` describes, for a square image."""
    if len(re.findall("[+,]", text)) >= MAX_MOVES:
        raise CaviaError(f"A preset has at most {MAX_MOVES} moves.")
    parts = [part.partition("@") for part in text.split(",")]
    segments = [_parse_segment(moves) for moves, _, _ in parts]
    time = np.linspace(0, 1, frames)
    if "@" not in text:
        return _chain_segments(segments, time)
    key_times = [0.0, *(_parse_float(time_text) for _, _, time_text in parts)]
    if not (np.all(np.diff(key_times) > 1e-6) and key_times[-1] <= 1):
        raise CaviaError(
            f"In {text!r}, every keyframe needs a time, rising from above 0 to at most 1, "
            "as in orbit-left@0.4,arc-up@1."
        )
    return _interpolate_keyframes(segments, key_times, time)


def _parse_segment(text: str) -> Segment:
    """Parses simultaneous moves, such as "pan:10+dolly-in"."""
    move_texts = re.split(r"(?<![:\d.]e)(?<!:)\+", text)  # not the sign in :+20 or 1e+2
    return [
        _parse_move(move_text, COMBINED_FRACTION if len(move_texts) > 1 else 1)
        for move_text in move_texts
    ]


def _parse_move(text: str, default_fraction: float) -> tuple[Move, float]:
    """Parses "name[:amount]" into a move and its signed amount; a zoom's is in doublings.

    Without an amount, it takes `default_fraction` of the move's default.
    """
    name, colon, amount_text = (part.strip() for part in text.partition(":"))
    if name not in _MOVES_BY_NAME:
        close_matches = difflib.get_close_matches(name.lower()[:40], _MOVES_BY_NAME, n=1)
        suggestion = f" Did you mean {close_matches[0]}?" if close_matches else ""
        raise CaviaError(
            f"There is no preset {name!r}.{suggestion}",
            hint="`cavia cameras --list` shows them all.",
        )
    move_type, sign = _MOVES_BY_NAME[name]
    if colon and not move_type.unit:
        raise CaviaError(f"{name} takes no amount.")
    amount = _parse_float(amount_text) if colon else move_type.default
    min_amount = 1 / MAX_AMOUNT if move_type.unit == "times" else -MAX_AMOUNT
    if not min_amount <= amount <= MAX_AMOUNT:
        raise CaviaError(
            f"The amount of {name} is a number from {min_amount:g} to {MAX_AMOUNT}, "
            f"as in {name}:{move_type.default:g}, not {amount_text!r}."
        )
    amount = math.log2(amount) if move_type.unit == "times" else amount
    return move_type, sign * amount * (1 if colon else default_fraction)


def _parse_float(text: str) -> float:
    """Parses `text` as a float. Returns NaN, which fails every range check, if it is not one."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _compute_controls(
    segment: Segment, time: np.ndarray, distance: float = PIVOT_DEPTH
) -> np.ndarray:
    """Returns the controls [F, 9] of `segment` at `time` [F], with the pivot at `distance`."""
    controls = np.zeros((len(time), len(CONTROLS)))
    for move_type, amount in segment:
        for control, values in move_type.motion(amount, time, distance).items():
            controls[:, CONTROLS.index(control)] += values
    return controls


def _chain_segments(segments: list[Segment], time: np.ndarray) -> Cameras:
    """Returns cameras at `time` [F]. Each segment starts at the last one's end, in its axes."""
    poses = np.eye(4)
    accumulated_controls = np.zeros((len(time), len(CONTROLS)))
    for index, segment in enumerate(segments):
        # The dolly is carried over so that an orbit after it still circles the same point.
        start = accumulated_controls[-1].copy()
        progress = np.clip(time * len(segments) - index, 0, 1)
        controls = _compute_controls(segment, progress, PIVOT_DEPTH - start[DOLLY])
        step = np.linalg.inv(controls_to_camera(start)[0]) @ controls_to_camera(start + controls)[0]
        poses = poses @ step
        accumulated_controls[:, [DOLLY, ZOOM]] += controls[:, [DOLLY, ZOOM]]
    return Cameras(poses, controls_to_camera(accumulated_controls)[1])


def _interpolate_keyframes(
    segments: list[Segment], key_times: list[float], time: np.ndarray
) -> Cameras:
    """Returns cameras at `time` [F] that pass the end of each segment at its key time.

    Interpolates the controls and not the poses, so orbits stay circular and nothing overshoots.
    """
    from scipy.interpolate import PchipInterpolator

    keys = [_compute_controls(segment, np.ones(1))[0] for segment in [[], *segments]]
    if key_times[-1] < 1:
        key_times, keys = [*key_times, 1], [*keys, keys[-1]]
    return Cameras(*controls_to_camera(PchipInterpolator(key_times, keys)(time)))
