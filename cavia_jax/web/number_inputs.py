"""Validates the numbers that are typed on the page."""

from collections.abc import Mapping
from typing import Any

import gradio as gr

from cavia_jax.errors import CaviaError


def disable_slider_validation() -> None:
    """Makes every `gr.Slider` pass its value on unchecked, for `read_number` to validate.

    Gradio answers an empty or out-of-range box with a traceback. A subclass would be narrower, but
    Gradio writes a .pyi file into the package for each one.
    """
    gr.Slider.preprocess = lambda self, payload: payload  # type: ignore[method-assign]


def read_number(values: Mapping[Any, Any], box: gr.Number | gr.Slider, name: str = "") -> Any:
    """Returns the value of `box` in `values`. Errors call it `name`, or else by its label."""
    if (value := values[box]) is None:
        raise CaviaError(f"{name or box.label} is empty: type a number.")
    return value


def read_slider(values: Mapping[Any, Any], slider: gr.Slider) -> Any:
    """Returns the value of `slider` in `values`, which must be within its initial range."""
    if not slider.minimum <= (value := read_number(values, slider)) <= slider.maximum:
        raise CaviaError(f"{slider.label} goes from {slider.minimum:g} to {slider.maximum:g}.")
    return value
