"""The controls of one view: a preset with its amount, typed preset text, or a camera file."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gradio as gr

from cavia_jax.cameras import Cameras
from cavia_jax.cameras.files import CONVENTIONS, read_cameras
from cavia_jax.cameras.files.matrices import MissingConventionError
from cavia_jax.cameras.presets import MOVES, PRESETS, Move, preset
from cavia_jax.data.synthetic.paths import MAX_CONTROL_VALUES
from cavia_jax.errors import CaviaError
from cavia_jax.models.config import ModelConfig
from cavia_jax.web.number_inputs import read_number

Values = Mapping[Any, Any]  # each Gradio component's current value

SILENT_EVENT_OPTIONS: dict[str, Any] = {"show_progress": "hidden", "trigger_mode": "always_last"}
FILE_CONVENTION = "The file's own"
LATENT_MODEL_MAX_DEGREES = 60.0  # the range of the views of rendered objects
# The control that limits a move, where their names differ.
_LIMITING_CONTROLS = {"dolly-zoom": "dolly", "spiral": "arc", "figure-eight": "orbit"}


class ViewControls:
    """The Gradio components that choose one view's camera path.

    Args:
        index: the view's index.
        default_preset: the preset that is selected at first.
        config: the model's config, which limits the amounts.
        visible: whether the view is shown at first.
    """

    def __init__(self, index: int, default_preset: str, config: ModelConfig, visible: bool) -> None:
        self.index = index
        self.config = config
        with gr.Group(visible=visible, elem_id=f"view-{index}") as self.group:
            with gr.Row(equal_height=True):
                self.path = gr.Dropdown(
                    PRESETS,
                    value=default_preset,
                    label=f"Path of view {index}",
                    allow_custom_value=True,
                    min_width=150,
                )
                self.amount = gr.Slider(
                    **self._get_slider_options(default_preset), min_width=200, buttons=[]
                )
            self.convention = gr.Dropdown(
                [FILE_CONVENTION, *CONVENTIONS], label="Convention", visible=False
            )
            self.file = gr.UploadButton("Use a camera file", size="sm")
        self.inputs = [self.path, self.amount, self.convention, self.file]
        # This counter triggers the preview once the amount matches the new move, and also when a
        # corrected file is uploaded under the same name.
        update_count = gr.State(0)
        dependent_controls = [self.amount, self.convention]
        for event in (
            self.file.upload(
                self._select_file, self.file, [self.path, self.convention], **SILENT_EVENT_OPTIONS
            ),
            self.path.change(
                self._update_controls,
                [self.path, self.file],
                dependent_controls,
                **SILENT_EVENT_OPTIONS,
            ),
        ):
            event.then(lambda count: count + 1, update_count, update_count, **SILENT_EVENT_OPTIONS)
        self.changes = [update_count.change, self.amount.change, self.convention.change]

    def read_spec(self, values: Values) -> tuple[Cameras | str, str]:
        """Returns this view's `Cameras` or preset text from `values`, and its display name."""
        text = (values[self.path] or "").strip()
        file = values[self.file]
        with translate_errors(file, prefix=f"View {self.index}: "):
            if file and text == _format_file_label(file):
                convention = values[self.convention]
                cameras = read_cameras(file, None if convention == FILE_CONVENTION else convention)
                return cameras, Path(file).name
            if _takes_amount(text):
                amount = read_number(values, self.amount, "The amount")
                text = f"{text}:{amount:g}"
            preset(text, 1)  # typed text must be a preset, so that it never names a local file
            for name, amount in re.findall(r"([a-z-]+)\s*:([^,@+]*(?:(?<=[:e])\+[^,@+]*)*)", text):
                self._check_range(name, float(amount))
            return text, text

    def _check_range(self, name: str, amount: float) -> None:
        """Raises CaviaError if `amount` of the move `name` exceeds the model's training range."""
        move_type, limit = self._get_move_limit(name)
        magnitude = max(amount, 1 / amount) if move_type.unit == "times" else abs(amount)
        if magnitude > limit:
            raise CaviaError(f"{name} goes up to {limit:g} {move_type.unit} with this model.")

    def _get_move_limit(self, name: str) -> tuple[Move, float]:
        """Returns the move called `name`, and its largest amount in the model's training data."""
        base = name if name in MOVES else name.rpartition("-")[0]
        move_type = MOVES[base]
        max_control = MAX_CONTROL_VALUES[_LIMITING_CONTROLS.get(base, base)]
        if move_type.unit == "degrees" and self.config.autoencoder:
            return move_type, LATENT_MODEL_MAX_DEGREES
        if move_type.unit == "times":
            return move_type, round(2**max_control, 1)
        return move_type, max_control

    def _get_slider_options(self, name: str) -> dict[str, Any]:
        """Returns the `gr.Slider` arguments for the amount of the move `name`."""
        move_type, limit = self._get_move_limit(name)
        return {
            "label": f"Amount, in {move_type.unit}",
            "value": move_type.default,
            "minimum": 1 if move_type.unit == "times" else 0,
            "maximum": limit,
            "step": 1 if move_type.unit == "degrees" else 0.05,
        }

    def _select_file(self, file: str) -> tuple[str, str]:
        """Returns the dropdown values that select the uploaded `file`, with its own convention."""
        return _format_file_label(file), FILE_CONVENTION

    def _update_controls(self, text: str | None, file: str | None) -> tuple[Any, Any]:
        """Returns the updates that show the slider for a move, and the convention for a file."""
        text = (text or "").strip()
        slider = self._get_slider_options(text) if _takes_amount(text) else {}
        is_file = bool(file and text == _format_file_label(file))
        return gr.update(visible=bool(slider), **slider), gr.update(visible=is_file)


def _format_file_label(file: str) -> str:
    return f"File {Path(file).name}"


def _takes_amount(text: str) -> bool:
    """Returns whether `text` is the name of one preset that takes an amount."""
    return text in PRESETS and text != "static"


def hide_upload_paths(message: str, *uploads: str | None) -> str:
    """Returns `message` with the temporary path of each of `uploads` replaced by its file name."""
    for file in map(Path, filter(None, uploads)):
        message = message.replace(str(file), file.name)
    return message


@contextlib.contextmanager
def translate_errors(*uploads: str | None, prefix: str = "") -> Iterator[None]:
    """Re-raises a CaviaError with the text that the page shows, and without its hint.

    The paths of `uploads` are hidden, and `prefix` is prepended.
    """
    try:
        yield
    except CaviaError as error:
        message = hide_upload_paths(str(error), *uploads)
        if isinstance(error, MissingConventionError):
            message += " Choose it under Convention."
        raise CaviaError(prefix + message) from error
