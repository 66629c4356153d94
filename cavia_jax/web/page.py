"""Builds and serves the web page of `cavia ui`."""

import html
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from cavia_jax.errors import Cancelled, CaviaError
from cavia_jax.io import media
from cavia_jax.multiview.pipeline import Pipeline
from cavia_jax.multiview.request import Request
from cavia_jax.sampling.result import Result
from cavia_jax.web.form import Form, make_message_update
from cavia_jax.web.preview import render_path_preview, tile_labeled_views
from cavia_jax.web.runs import RunQueue
from cavia_jax.web.views import SILENT_EVENT_OPTIONS, Values, translate_errors

LOOPBACK = "127.0.0.1"
MAX_UPLOAD_SIZE = "100mb"
DESCRIPTION = "It turns one image and a camera path per view into videos of one scene."
WARP_DESCRIPTION = (
    "It warps the photo along each camera path, and fills in only what the photo does not show. "
    "It animates nothing: people, water and clouds stand still."
)
# In the browser, so that it is immediate and cannot arrive after the run has ended.
SHOW_STOPPING_JS = "() => ({__type__: 'update', value: 'Stopping…', interactive: false})"

Updates = dict[Any, Any]  # by Gradio component


@dataclass
class TabState:
    """What the server remembers of one browser tab."""

    stop_event: threading.Event = field(default_factory=threading.Event)
    shows_error: bool = False  # from the last press of Generate


def build_page(pipeline: Pipeline, temporary_directory: Path) -> gr.Blocks:
    """Builds the page for `pipeline`. Results are written under `temporary_directory`."""
    tabs: dict[str | None, TabState] = defaultdict(TabState)
    run_queue = RunQueue()
    request_lock = threading.Lock()  # a request may load a depth model

    def show_paths(values: Values) -> tuple[Any, Any]:
        try:
            return gr.update(
                value=render_path_preview(form.resolve_cameras(values)), visible=True
            ), make_message_update("")
        except CaviaError as error:
            return gr.update(visible=False), make_message_update(str(error), "error-message")

    def update_buttons(running: bool) -> Updates:
        return {
            generate_button: gr.update(interactive=not running),
            stop_button: gr.update(value="Stop", interactive=running),
        }

    def request_stop(session: gr.Request) -> None:
        tabs[session.session_hash].stop_event.set()

    def refresh_error(values: Values, session: gr.Request) -> Any:
        """Replaces the error of the last press of Generate by any that `values` still have."""
        tab, message = tabs[session.session_hash], ""
        if tab.shows_error:
            try:
                form.check_values(values)
            except CaviaError as error:
                message = str(error)
        if not tab.shows_error:  # checked again, since a run may have started meanwhile
            return gr.skip()
        tab.shows_error = bool(message)
        return make_message_update(message, "error-message")

    def generate(values: Values, session: gr.Request) -> Iterator[Updates]:
        tab = tabs[session.session_hash]
        tab.stop_event, tab.shows_error = threading.Event(), False
        yield update_buttons(running=True) | {status: make_message_update("")}
        try:
            with request_lock:
                request = form.build_request(values)
            # Only a valid request replaces the last result.
            warning_text = "\n".join(form.format_warnings(request, values))
            yield {
                warnings: make_message_update(warning_text, "warning-message"),
                video: None,
                caption: make_message_update(""),
                download: gr.update(interactive=False),
            }
            yield show_result(run_request(request, tab.stop_event))
        except CaviaError as error:
            tab.shows_error = not isinstance(error.__cause__, Cancelled)
            message = (str(error), "error-message") if tab.shows_error else ("Stopped.", "note")
            yield {status: make_message_update(*message)}

    def run_request(request: Request, stop_event: threading.Event) -> Result:
        progress = gr.Progress()
        if run_queue:
            progress(0, "Waiting for another run")
        with translate_errors(), run_queue.acquire(stop_event):
            progress(0, "Starting")
            return pipeline.run(
                request,
                lambda done, steps: progress((done, steps), "Generating"),
                lambda step: stop_event.is_set() and step.cancel(),
            )

    def show_result(result: Result) -> Updates:
        directory = Path(tempfile.mkdtemp(dir=temporary_directory))
        media.write_video(directory / "views.mp4", tile_labeled_views(result), result.fps)
        archive = shutil.make_archive(
            str(directory / "cavia"), "zip", result.save(directory / "result")
        )
        return {
            video: directory / "views.mp4",
            caption: make_message_update(_format_caption(result.record)),
            download: gr.update(value=archive, interactive=True),
        }

    with gr.Blocks(title="Cavia", analytics_enabled=False) as page:
        gr.HTML(_format_header(pipeline), padding=False, elem_id="header")
        with gr.Row():
            with gr.Column(scale=2, min_width=300):
                is_demo = pipeline.origin.get("path") == "demo"
                form = Form(page, pipeline.model.config, temporary_directory, is_demo)
            with gr.Column(scale=3, min_width=300):
                plot = gr.HTML(container=True, padding=True, elem_id="preview")
                path_error = gr.HTML(
                    visible=False, container=True, padding=True, elem_id="path-error"
                )
                with gr.Row():
                    generate_button = gr.Button(
                        "Generate", variant="primary", scale=3, min_width=120
                    )
                    stop_button = gr.Button("Stop", interactive=False, scale=1, min_width=120)
                status = gr.HTML(visible=False, padding=False, elem_id="status")
                warnings = gr.HTML(visible=False, padding=False, elem_id="warnings")
                video = gr.Video(
                    show_label=False, autoplay=True, loop=True, interactive=False, buttons=[]
                )
                caption = gr.HTML(visible=False, padding=False, elem_id="caption")
                download = gr.DownloadButton("Download the result folder", interactive=False)

        gr.on(
            [page.load, *form.path_changes],
            show_paths,
            form.path_inputs,
            [plot, path_error],
            **SILENT_EVENT_OPTIONS,
        )
        gr.on(form.changes, refresh_error, form.inputs, status, **SILENT_EVENT_OPTIONS)
        buttons = [generate_button, stop_button]
        generate_button.click(
            generate,
            form.inputs,
            [*buttons, status, warnings, video, caption, download],
            show_progress_on=video,
            concurrency_limit=None,  # `run_queue` orders the runs
        ).then(lambda: update_buttons(running=False), None, buttons, **SILENT_EVENT_OPTIONS)
        stop_button.click(None, None, stop_button, js=SHOW_STOPPING_JS)
        stop_button.click(request_stop, **SILENT_EVENT_OPTIONS)
        page.unload(request_stop)
    return page


def _format_header(pipeline: Pipeline) -> str:
    """Returns the HTML of the title, and of what the model of `pipeline` does."""
    description = WARP_DESCRIPTION if pipeline.model.config.inpaints else DESCRIPTION
    name = html.escape(pipeline.origin["path"])
    return f"<h1>Cavia</h1><p>The model is <b>{name}</b>. {description}</p>"


def _format_caption(record: dict[str, Any]) -> str:
    """Returns the sentences that describe a result, from its `record`."""
    depth = f" with depth from {record['depth']}" if record["depth"] else ""
    height, width = record["size"]
    first_guidance, last_guidance = record["guidance"]
    caption = (
        f"Made from {record['image']}{depth}, along {' and '.join(record['cameras'])}. "
        f"Seed {record['seed']}, {record['steps']} steps of the {record['sampler']} sampler, "
        f"{width}×{height}, guidance {first_guidance:g} to {last_guidance:g}. "
        f"The model is {record['model']['path']}."
    )
    if len(record["cameras"]) > 1 and not record["switches"]["cross_view"]:
        caption += " This model samples its views independently, so they may disagree."
    return caption


def serve_page(page: gr.Blocks, port: int | None) -> str:
    """Serves `page` on the loopback `port`, or a free one, in the background. Returns its URL."""
    # Checking the Host header prevents DNS rebinding to the loopback address.
    host_check = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    _, address, _ = page.launch(
        server_name=LOOPBACK,
        server_port=port,
        share=False,
        ssr_mode=False,
        mcp_server=False,
        app_kwargs={"middleware": [host_check]},
        max_file_size=MAX_UPLOAD_SIZE,
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=Path(__file__).with_name("page.css"),
        head=f"<script>{Path(__file__).with_name('preview.js').read_text()}</script>",
        footer_links=[],
        prevent_thread_lock=True,
        quiet=True,
    )
    return address
