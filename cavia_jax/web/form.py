"""The page's input controls, and the request that their values describe."""

import contextlib
import dataclasses
import html
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from cavia_jax.cameras import Cameras
from cavia_jax.diffusion.sampling import SAMPLERS
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.errors import CaviaError
from cavia_jax.io import media
from cavia_jax.models.config import ModelConfig
from cavia_jax.multiview import demo
from cavia_jax.multiview.depth_files import DEPTH_SUFFIXES
from cavia_jax.multiview.request import Request, make_request
from cavia_jax.web.number_inputs import disable_slider_validation, read_number, read_slider
from cavia_jax.web.views import (
    SILENT_EVENT_OPTIONS,
    Values,
    ViewControls,
    hide_upload_paths,
    translate_errors,
)

DEFAULT_PATHS = ("orbit-left", "orbit-right", "dolly-in", "arc-up")  # the default path of each view
DEFAULT_VIEW_COUNT = 2
CROP_HEIGHT = 260
MAX_SIDE = 1024
MAX_STEPS = 100
MAX_FRAMES = 600
MAX_GUIDANCE = 10
# Fixed, because a typed name could refer to a directory on the server.
DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Small-hf"
NO_DEPTH = "None"
DEPTH_FILE = "From a file"
ESTIMATED_DEPTH = "Estimate it"
INVERSE_LABEL = "It holds inverse depth or disparity"

DEPTH_NOTE = (
    "Without depth, the photo lies on a gentle slope. "
    "An estimate downloads Depth Anything V2 Small the first time."
)
DEMO_NOTE = "The demo model knows only synthetic scenes. For photos, use the model named photo."
SYNTAX_NOTE = (
    "A path can be typed too: `orbit-left:10+dolly-in:0.5` combines moves, `dolly-in,pan-right` "
    "chains them, and `orbit-left@0.5,arc-up@1` sets keyframes."
)


class Form:
    """The input components of the page.

    Args:
        page: the page under construction.
        config: the model's config.
        temporary_directory: where synthetic input images are written.
        is_demo: whether the model is the demo model, which gets a note.
    """

    def __init__(
        self, page: gr.Blocks, config: ModelConfig, temporary_directory: Path, is_demo: bool
    ) -> None:
        disable_slider_validation()
        self.config = config
        self.temporary_directory = temporary_directory
        self._add_image(is_demo)
        self._add_depth()
        self._add_length()
        self.view_count = gr.Radio(
            range(1, len(DEFAULT_PATHS) + 1), value=DEFAULT_VIEW_COUNT, label="Views"
        )
        self.views = [
            ViewControls(index, text, config, index < DEFAULT_VIEW_COUNT)
            for index, text in enumerate(DEFAULT_PATHS)
        ]
        gr.Markdown(SYNTAX_NOTE)
        self._add_options()

        groups = [view.group for view in self.views]
        self.view_count.change(self._show_views, self.view_count, groups, **SILENT_EVENT_OPTIONS)
        is_size_typed = gr.State(False)
        gr.on(
            [side.input for side in self.size],
            lambda: True,
            None,
            is_size_typed,
            **SILENT_EVENT_OPTIONS,
        )
        self.image.change(
            self._suggest_size, [self.image, is_size_typed], self.size, **SILENT_EVENT_OPTIONS
        )
        size_changes = [side.change for side in self.size]
        crop_triggers = [page.load, self.image.change, *size_changes]
        crop_outputs = [self.crop, self.image_error]
        gr.on(
            crop_triggers,
            self._update_crop,
            {self.image, *self.size},
            crop_outputs,
            **SILENT_EVENT_OPTIONS,
        )
        self.path_changes = [
            self.view_count.change,
            *size_changes,
            *(change for view in self.views for change in view.changes),
        ]
        view_inputs = [component for view in self.views for component in view.inputs]
        self.path_inputs = {self.view_count, *self.size, *view_inputs}
        depth: set[Any] = {self.depth, self.depth_file, self.inverse}
        options: set[Any] = {self.seed, self.sampler, self.steps, *self.guidance}
        options |= {self.frames, self.last_frame}
        self.inputs: set[Any] = {self.image, *depth, *options, *self.path_inputs}
        self.changes = [*self.path_changes, *(box.change for box in (self.image, *depth, *options))]

    def resolve_cameras(self, values: Values) -> list[Cameras]:
        """Returns the paths that `values` describe, as the model would receive them."""
        specs, _ = self._read_paths(values)
        with translate_errors():
            size = self._read_size(values)
            return make_request(self.config, Image.new("RGB", size[::-1]), specs, size=size).cameras

    def check_values(self, values: Values) -> None:
        """Raises the CaviaError that `build_request` would, without running a depth model."""
        is_estimated = values[self.depth] == ESTIMATED_DEPTH
        self.build_request({**values, self.depth: NO_DEPTH} if is_estimated else values)

    def build_request(self, values: Values) -> Request:
        """Returns the request that `values` describe. Its record has no temporary paths."""
        image = values[self.image]
        file = values[self.depth_file]
        if not image:
            raise CaviaError("Upload an image first.")
        from_file = values[self.depth] == DEPTH_FILE
        if from_file and not file:
            raise CaviaError("Upload a depth map, or choose another kind of depth.")
        depth = {DEPTH_FILE: file, ESTIMATED_DEPTH: DEPTH_MODEL}.get(values[self.depth])
        specs, names = self._read_paths(values)
        last_frame = values[self.last_frame]
        with translate_errors(image, file, last_frame):
            request = make_request(
                self.config,
                image,
                specs,
                conditioning_frames={(0, -1): last_frame} if last_frame else None,
                frames=read_slider(values, self.frames),
                depth=depth and str(depth),
                inverse_depth=from_file and values[self.inverse],
                seed=read_number(values, self.seed),
                sampler=values[self.sampler],
                steps=read_slider(values, self.steps),
                size=self._read_size(values),
                guidance=tuple(read_slider(values, slider) for slider in self.guidance),
            )
        depth = Path(file).name if from_file else depth
        display_names: dict[str, Any] = {
            "image": Path(image).name,
            "cameras": names,
            "depth": depth,
        }
        if last_frame:
            display_names["conditioning_frames"] = {"0:-1": Path(last_frame).name}
        return dataclasses.replace(request, record=request.record | display_names)

    def format_warnings(self, request: Request, values: Values) -> list[str]:
        """Returns the warnings of `request`, each with advice that names the controls."""
        advice = {"cameras": "A smaller amount keeps more of the photo."}
        if values[self.depth] == DEPTH_FILE:
            action = (
                "If white is far, uncheck" if values[self.inverse] else "If white is near, check"
            )
            advice["inverse_depth"] = f'{action} "{INVERSE_LABEL}".'
        messages = (f"{item.message} {advice.get(item.option, '')}" for item in request.warnings)
        uploads = values[self.image], values[self.depth_file]
        return [hide_upload_paths(message.strip(), *uploads) for message in messages]

    def _read_paths(self, values: Values) -> tuple[list[Any], list[str]]:
        """Returns the camera spec and the display name of each visible view."""
        specs_and_names = [view.read_spec(values) for view in self.views[: values[self.view_count]]]
        return [spec for spec, _ in specs_and_names], [name for _, name in specs_and_names]

    def _read_size(self, values: Values) -> tuple[int, int]:
        """Returns the validated (height, width) in `values`."""
        height, width = (read_number(values, side) for side in self.size)
        max_side = max(MAX_SIDE, *self.config.settings.size)
        if max(height, width) > max_side:
            raise CaviaError(f"The height and the width go up to {max_side} on this page.")
        # Raises an error that names the nearest valid size.
        self.config.get_latent_shape((height, width))
        return height, width

    def _add_image(self, is_demo: bool) -> None:
        """Adds the image upload and its crop preview, and synthetic scenes for non-warp models."""
        # A plain file, untouched by Gradio, so that it is read as in `generate`.
        offers_scenes = not self.config.switches.warp
        default_image = self._write_scene_image(0) if offers_scenes else None
        label = "Image" if offers_scenes else "Upload a photo"
        self.image = gr.File(default_image, label=label, height=150, elem_id="image")
        self.image_error = gr.HTML(visible=False, padding=False, elem_id="image-error")
        self.crop = gr.Image(
            height=CROP_HEIGHT,
            format="png",
            interactive=False,
            visible=False,
            buttons=[],
            elem_id="crop",
        )
        if offers_scenes:
            scene_index = gr.State(0)
            next_scene_button = gr.Button("Another synthetic scene", size="md")
            outputs = [scene_index, self.image]
            next_scene_button.click(
                lambda n: (n + 1, self._write_scene_image(n + 1)),
                scene_index,
                outputs,
                **SILENT_EVENT_OPTIONS,
            )
            gr.Markdown(DEMO_NOTE, visible=is_demo)

    def _add_depth(self) -> None:
        with gr.Group(visible=self.config.switches.warp):
            choices = [NO_DEPTH, DEPTH_FILE, ESTIMATED_DEPTH]
            self.depth = gr.Radio(choices, value=NO_DEPTH, label="Depth", info=DEPTH_NOTE)
            self.depth_file = gr.File(
                label=f"Depth map ({', '.join(DEPTH_SUFFIXES)})",
                height=150,
                visible=False,
                elem_id="depth",
            )
            self.inverse = gr.Checkbox(label=INVERSE_LABEL, visible=False)
        self.depth.change(
            lambda choice: [gr.update(visible=choice == DEPTH_FILE) for _ in range(2)],
            self.depth,
            [self.depth_file, self.inverse],
            **SILENT_EVENT_OPTIONS,
        )

    def _add_length(self) -> None:
        """Adds the number of frames, and an upload of the last one if the model takes it."""
        switches = self.config.switches
        with gr.Accordion("Length and last frame", open=False):
            frames = self.config.settings.frames
            self.frames = gr.Slider(1, MAX_FRAMES, frames, step=1, label="Frames", buttons=[])
            self.last_frame = gr.File(
                label="The first view's last frame, as seen from the end of its path",
                height=150,
                visible=switches.conditioning_frames or switches.warp,
                elem_id="last-frame",
            )

    def _add_options(self) -> None:
        """Adds the seed, sampler, step, size and guidance controls."""
        settings = self.config.settings
        size_multiple = self.config.size_multiple
        is_adjustable = not resolve_sampling(self.config).is_distilled
        slider = partial(gr.Slider, buttons=[], min_width=140, interactive=is_adjustable)

        def get_default_steps(sampler: str) -> int:
            return resolve_sampling(self.config, sampler).steps

        with gr.Accordion("Seed, steps, size and guidance", open=False):
            self.seed = gr.Number(0, label="Seed", precision=0)
            self.sampler = gr.Radio(
                list(SAMPLERS), value=settings.sampler, label="Sampler", interactive=is_adjustable
            )
            max_steps = max(MAX_STEPS, settings.steps)
            self.steps = slider(
                1, max_steps, get_default_steps(settings.sampler), step=1, label="Steps"
            )
            with gr.Row():
                default_size = self.config.size_for(settings.size)
                self.size = [
                    gr.Number(side, label=name, step=size_multiple, precision=0, min_width=100)
                    for name, side in zip(("Height", "Width"), default_size, strict=True)
                ]
            with gr.Row():
                max_guidance = max(MAX_GUIDANCE, *settings.guidance)
                self.guidance = [
                    slider(0, max_guidance, scale, step=0.1, label=f"Guidance, {end} frame")
                    for end, scale in zip(("first", "last"), settings.guidance, strict=True)
                ]
        self.sampler.change(get_default_steps, self.sampler, self.steps, **SILENT_EVENT_OPTIONS)

    def _write_scene_image(self, index: int) -> str:
        """Renders the synthetic scene `index` to a file, and returns its path."""
        # At the model's size, so that the image reaches it exactly as in training.
        file = self.temporary_directory / f"scene-{index}.png"
        Image.fromarray(demo.scene_image(index, self.config.settings.size)).save(file)
        return str(file)

    def _show_views(self, count: int) -> list[Any]:
        return [gr.update(visible=view.index < count) for view in self.views]

    def _suggest_size(self, file: str | None, is_size_typed: bool) -> Any:
        """Returns the size that suits the image `file`, if it can vary and none was typed."""
        if file and not is_size_typed and self.config.settings.longer_side:
            with contextlib.suppress(CaviaError):  # `_update_crop` reports it
                return self.config.size_for(media.read_image(file).size[::-1])
        return gr.skip()

    def _update_crop(self, values: Values) -> tuple[Any, Any]:
        """Returns the updates of the crop preview and of its error message."""
        file = values[self.image]
        try:
            height, width = self._read_size(values)
            with translate_errors(file):
                crop = media.fit_image(media.read_image(file), (height, width)) if file else None
        except CaviaError as error:
            return gr.update(visible=False), make_message_update(str(error), "error-message")
        crop = None if crop is None else demo.enlarged(crop, 2 * CROP_HEIGHT)  # keeps pixels sharp
        label = f"As the model sees it, {width}×{height}"
        return gr.update(value=crop, label=label, visible=bool(file)), make_message_update("")


def make_message_update(text: str, css_class: str = "note") -> Any:
    """Returns a `gr.HTML` update that shows `text`, escaped since it may quote user input."""
    markup = f'<p role="status" class="{css_class}">{html.escape(text)}</p>'
    return gr.update(value=markup, visible=bool(text))
