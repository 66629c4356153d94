"""Tests the web page in headless Chromium. The screenshots are left in pytest's tmp_path."""

import base64
import contextlib
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from cavia_jax import DEFAULT_MODEL, Cancelled, CaviaError, Pipeline, read_cameras
from cavia_jax.cameras.files import write_cameras
from cavia_jax.cameras.presets import preset
from cavia_jax.cli import main
from cavia_jax.io.media import fit_image, read_image, write_video
from cavia_jax.multiview import depth
from cavia_jax.multiview.request import make_request
from cavia_jax.sampling.denoising import Step
from tests.conftest import ROOT

pytest.importorskip("gradio")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=90_000)

pytestmark = pytest.mark.filterwarnings("ignore:::gradio")

CASES = ROOT / "tests/cases"
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
GET_TRACKS_JS = """() => [...document.querySelectorAll('#preview .track[points]')]
    .map(line => JSON.parse(line.dataset.points).at(-1))"""
GET_PIXELS_JS = """element => {
    const canvas = document.createElement('canvas');
    canvas.width = element.videoWidth ?? element.naturalWidth;
    canvas.height = element.videoHeight ?? element.naturalHeight;
    canvas.getContext('2d').drawImage(element, 0, 0);
    return canvas.toDataURL().split(',')[1];
}"""


class GatedPipeline(Pipeline):
    """A pipeline that blocks until the test sets two events.

    It waits for `compiled` without a callback, as compilation does, and then in a step for `gate`.
    """

    def run(self, request, progress=None, callback=None):
        self.requests.append(request)
        self.compiled.wait()
        try:
            while not self.gate.wait(0.05):
                progress(1, request.plan.steps)
                callback(Step(1, request.plan.steps, None, None))
        except Cancelled:
            self.cancelled.set()
            raise
        return super().run(request, progress, callback)


@contextlib.contextmanager
def serve_model(model, temporary_directory):
    """Serves the page for `model`, and yields its address and pipeline."""
    from cavia_jax.web.page import build_page, serve_page

    pipeline = GatedPipeline.load(model)
    pipeline.gate, pipeline.compiled, pipeline.cancelled = (threading.Event() for _ in range(3))
    pipeline.requests = []
    with pytest.MonkeyPatch.context() as patch:
        # The variable is global, so all servers must share this directory.
        patch.setenv("GRADIO_TEMP_DIR", str(temporary_directory.parent / "gradio"))
        patch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
        blocks = build_page(pipeline, temporary_directory)
        try:
            yield SimpleNamespace(address=serve_page(blocks, None), pipeline=pipeline)
        finally:
            pipeline.compiled.set()
            pipeline.gate.set()
            blocks.close()


@pytest.fixture(scope="module")
def server(toy_model, tmp_path_factory):
    with serve_model(toy_model, tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(scope="module")
def photo_server(tmp_path_factory):
    with serve_model(DEFAULT_MODEL, tmp_path_factory.mktemp("photo")) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@contextlib.contextmanager
def open_page(browser, server, tmp_path, width=1366, **options):
    """Yields the loaded page. A request to any other host is blocked, and fails the test."""
    page, external_urls = browser.new_page(viewport={"width": width, "height": 650}, **options), []
    page.set_default_timeout(90_000)
    external_url = re.compile(f"^(?!{re.escape(server.address)})http")
    page.route(external_url, lambda route: (external_urls.append(route.request.url), route.abort()))
    server.pipeline.compiled.set()
    server.pipeline.gate.set()
    page.goto(server.address)
    wait_for_tracks(page, "tracks.length == 2")
    yield page
    page.screenshot(path=tmp_path / "page.png", full_page=True)
    assert page.get_by_test_id("toast-body").count() == 0
    page.close()
    assert external_urls == []


@pytest.fixture
def page(browser, server, tmp_path):
    with open_page(browser, server, tmp_path) as page:
        yield page


@pytest.fixture
def photo_page(browser, photo_server, tmp_path):
    """The page of the default model. Its runs block, so that nothing compiles."""
    with open_page(browser, photo_server, tmp_path) as page:
        photo_server.pipeline.gate.clear()
        yield page


def wait_for_tracks(page, condition):
    page.wait_for_function(f"(tracks => {condition})(({GET_TRACKS_JS})())", polling=200)


def type_path(page, view, text):
    box = page.get_by_label(f"Path of view {view}")
    box.fill(text)
    box.press("Enter")


def upload_file(page, element_id, file):
    if page.locator(f"#{element_id} .file-preview").count():
        page.locator(f"#{element_id}").get_by_label("Clear").click()
    page.locator(f"#{element_id} input[type=file]").set_input_files(file)


def get_button(page, name):
    return page.get_by_role("button", name=name)


def read_pixels(element):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(element.evaluate(GET_PIXELS_JS)))))[
        ..., :3
    ]


def assert_download_matches(page, expected):
    """Checks the downloaded frames against the result `expected`, and returns its run.json."""
    with page.expect_download() as download:
        page.get_by_text("Download the result folder").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        for view, frames in enumerate(expected.frames):
            frame = Image.open(io.BytesIO(archive.read(f"frames/view_{view}/001.png")))
            np.testing.assert_array_equal(frame, frames[1])
        return json.loads(archive.read("run.json"))


def test_uploaded_photo_and_camera_file_generate_download(page, toy_model):
    photo, walk = CASES / "media/phone.HEIC", CASES / "cameras/bare.npz"
    upload_file(page, "image", photo)
    expect(page.locator("#image")).to_contain_text("phone")
    upload_file(page, "view-1", walk)
    expect(page.get_by_label("Path of view 1")).to_have_value("File bare.npz")
    expect(page.locator("#path-error")).to_contain_text(
        "View 1: bare.npz holds bare matrices, which do not say their convention. Choose it"
    )
    page.locator("#view-1").get_by_label("Convention").click()
    page.get_by_role("option", name="c2w-opencv").click()
    type_path(page, 0, "truck-right:0.5,pedestal-up:0.25")
    page.get_by_text("Seed, steps, size and guidance").click()
    page.get_by_label("Seed", exact=True).fill("7")
    wait_for_tracks(page, "tracks[0]?.[0] == 0.5 && tracks[0][2] == 0.25")

    get_button(page, "Generate").click()
    expect(page.locator("#caption")).to_contain_text(re.compile(r"phone\.HEIC.*bare\.npz\. Seed 7"))
    views = ["truck-right:0.5,pedestal-up:0.25", read_cameras(walk, "c2w-opencv")]
    run = assert_download_matches(page, Pipeline.load(toy_model)(photo, views, seed=7))
    assert (run["image"], run["cameras"][1]) == ("phone.HEIC", "bare.npz")
    assert os.environ["GRADIO_TEMP_DIR"] not in json.dumps(run)

    page.wait_for_function("document.querySelector('video')?.currentTime > 0", polling=200)
    video_frame = read_pixels(page.locator("video"))
    assert video_frame.shape == (64 + 512, 512 + 16 + 512, 3)
    assert video_frame[:, 516:524].max() < 60  # the gap
    assert min(video_frame[:64, 32:512].max(), video_frame[:64, 560:].max()) > 220  # the labels


def test_stopped_or_abandoned_run_offers_no_stale_result(page, server):
    generate, stop, download = (get_button(page, name) for name in ("Generate", "Stop", "Download"))
    status, pipeline = page.locator("#status"), server.pipeline
    expect(stop).to_be_disabled()
    generate.click()
    expect(download).to_be_enabled()

    pipeline.gate.clear()
    generate.click()
    expect(page.get_by_text("Generating")).to_be_visible()
    expect(generate).to_be_disabled()
    expect(download).to_be_disabled()
    expect(page.locator("video")).to_have_count(0)
    stop.click()
    expect(status).to_have_text("Stopped.")
    expect(download).to_be_disabled()

    pipeline.cancelled.clear()
    generate.click()
    expect(page.get_by_text("Generating")).to_be_visible()
    page.reload()
    assert pipeline.cancelled.wait(90)
    pipeline.gate.set()
    generate.click()
    expect(page.locator("#caption")).to_contain_text("Made from scene-0.png")


def test_invalid_request_keeps_last_result(page, toy_model):
    expect(page.locator("#header")).to_contain_text(f"The model is {toy_model}. It turns one image")
    get_button(page, "Generate").click()
    expect(page.locator("#caption")).to_contain_text(f"The model is {toy_model}.")
    source = page.locator("video").get_attribute("src")
    type_path(page, 0, "pan-lift")
    get_button(page, "Generate").click()
    status = page.locator("#status")
    expect(status).to_have_text("View 0: There is no preset 'pan-lift'. Did you mean pan-left?")
    expect(get_button(page, "Generate")).to_be_enabled()
    expect(page.locator("video")).to_have_attribute("src", source)
    expect(page.locator("#caption")).to_contain_text("along orbit-left")
    expect(get_button(page, "Download")).to_be_enabled()
    type_path(page, 0, "pan-left")
    expect(status).to_be_hidden()


def test_stop_shows_at_once_while_compiling_and_dequeues_waiting_run(
    page, browser, server, tmp_path
):
    pipeline = server.pipeline
    with open_page(browser, server, tmp_path / "second") as second_page:
        pipeline.requests.clear()
        pipeline.compiled.clear()
        get_button(page, "Generate").click()
        expect(page.get_by_text("Starting")).to_be_visible()
        get_button(page, "Stop").click()
        expect(get_button(page, "Stopping…")).to_be_disabled()
        page.screenshot(path=tmp_path / "stopping.png")

        get_button(second_page, "Generate").click()
        expect(second_page.get_by_text("Waiting for another run")).to_be_visible()
        get_button(second_page, "Stop").click()
        expect(second_page.locator("#status")).to_have_text("Stopped.")
        expect(get_button(page, "Stopping…")).to_be_visible()

        get_button(second_page, "Generate").click()
        expect(second_page.get_by_text("Waiting for another run")).to_be_visible()
        pipeline.compiled.set()
        expect(page.locator("#status")).to_have_text("Stopped.")
        expect(get_button(page, "Stop")).to_have_text("Stop")
        expect(second_page.locator("#caption")).to_contain_text("Made from")
        assert len(pipeline.requests) == 2


def test_invalid_numbers_get_plain_messages(page, capfd):
    amount, path_error = (
        page.locator("#view-0").get_by_role("spinbutton"),
        page.locator("#path-error"),
    )
    amount.fill("45")
    expect(path_error).to_have_text("View 0: orbit-left goes up to 23 degrees with this model.")
    amount.fill("")
    expect(path_error).to_have_text("View 0: The amount is empty: type a number.")
    amount.fill("5")
    expect(path_error).to_be_hidden()

    page.get_by_text("Seed, steps, size and guidance").click()
    page.get_by_label("Seed", exact=True).fill("")
    get_button(page, "Generate").click()
    status = page.locator("#status")
    expect(status).to_have_text("Seed is empty: type a number.")
    guidance = page.get_by_label("number input for Guidance, last frame")
    page.get_by_label("Seed", exact=True).fill("-1")
    expect(status).to_contain_text("seed must be an integer from 0")
    guidance.fill("")
    expect(status).to_have_text("Guidance, last frame is empty: type a number.")
    guidance.fill("45")
    expect(status).to_have_text("Guidance, last frame goes from 0 to 10.")
    assert "Traceback" not in capfd.readouterr().err


def test_default_model_is_described_and_error_is_in_view_until_fixed(photo_page, tmp_path):
    page, status = photo_page, photo_page.locator("#status")
    description = re.compile("The model is photo. It warps the photo .* It animates nothing")
    expect(page.locator("#header")).to_contain_text(description)
    get_button(page, "Generate").click()
    expect(status).to_have_text("Upload an image first.")
    expect(status).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") == 0
    page.screenshot(path=tmp_path / "error.png")
    upload_file(page, "image", CASES / "media/truth.png")
    expect(status).to_be_hidden()


def test_size_follows_photo_until_typed(photo_page, tmp_path):
    page, crop = photo_page, photo_page.locator("#crop")
    for name, size in {"wide": (80, 40), "tall": (40, 80), "square": (40, 40)}.items():
        Image.new("RGB", size).save(tmp_path / f"{name}.png")
    page.get_by_text("Seed, steps, size and guidance").click()
    upload_file(page, "image", tmp_path / "wide.png")
    expect(crop).to_contain_text("256×128")
    upload_file(page, "image", tmp_path / "tall.png")
    expect(crop).to_contain_text("128×256")
    page.get_by_label("Height", exact=True).fill("64")
    expect(crop).to_contain_text("128×64")
    page.locator("#image").get_by_label("Clear").click()
    expect(crop).to_be_hidden()
    upload_file(page, "image", tmp_path / "square.png")
    expect(crop).to_contain_text("128×64")
    get_button(page, "Generate").click()
    expect(page.get_by_text("Generating")).to_be_visible()
    expect(page.get_by_label("Height", exact=True)).to_have_value("64")


def upload_photo_and_depth(page, photo, depth_file):
    upload_file(page, "image", photo)
    page.get_by_label("From a file").check()
    upload_file(page, "depth", depth_file)
    expect(page.locator("#image .file-preview")).to_contain_text(photo.suffix)
    expect(page.locator("#depth .file-preview")).to_contain_text(depth_file.suffix)


def test_last_frame_and_length_reach_request(photo_page, photo_server):
    page, last_file = photo_page, CASES / "media/truth.png"
    upload_file(page, "image", CASES / "depth/photo.png")
    page.get_by_text("Length and last frame").click()
    page.get_by_label("number input for Frames").fill("30")
    upload_file(page, "last-frame", last_file)
    get_button(page, "Generate").click()
    expect(page.get_by_text("Generating")).to_be_visible()
    request = photo_server.pipeline.requests[-1]
    expected = fit_image(read_image(last_file), request.image.shape[:2])
    np.testing.assert_equal(request.given_frames, {(0, 29): expected})
    assert request.record["conditioning_frames"] == {"0:-1": "truth.png"}


def test_depth_warning_uses_page_labels(photo_page, tmp_path):
    white_is_near = np.linspace(50, 250, 64, dtype=np.uint8)[:, None].repeat(64, axis=1)
    Image.fromarray(white_is_near).save(file := tmp_path / "near.png")
    upload_photo_and_depth(photo_page, CASES / "media/truth.png", file)
    get_button(photo_page, "Generate").click()
    expect(photo_page.locator("#warnings")).to_have_text(
        "The depth map near.png has its top nearer than its bottom. "
        'If white is near, check "It holds inverse depth or disparity".'
    )
    expect(photo_page.locator("#warnings")).to_be_in_viewport()


@pytest.mark.slow
def test_exr_depth_is_read_and_camera_warning_clears(photo_page, photo_server):
    page, pipeline, photo = photo_page, photo_server.pipeline, CASES / "depth/photo.png"
    upload_photo_and_depth(page, photo, CASES / "depth/depth.exr")
    expect(page.locator("#depth")).to_contain_text(re.compile(r"Depth map \(.*\.npz.*\.exr"))
    type_path(page, 1, "pan-left:23+truck-left:1.15")
    get_button(page, "Generate").click()
    warnings = page.locator("#warnings")
    expect(warnings).to_contain_text(re.compile("view 1 is outside .* A smaller amount keeps"))
    get_button(page, "Stop").click()
    type_path(page, 1, "static")
    get_button(page, "Generate").click()
    expect(page.get_by_text("Generating")).to_be_visible()
    expect(warnings).to_be_hidden()
    expected = make_request(pipeline.model.config, photo, depth=CASES / "depth/true_distance.npy")
    np.testing.assert_allclose(pipeline.requests[-1].depth, expected.depth, rtol=0.01)


def test_amounts_are_limited_to_model_range(page):
    view = page.locator("#view-0").first
    type_path(page, 0, "dolly-in")
    expect(view).to_contain_text(re.compile(r"Amount, in units.*1\.15", re.DOTALL))
    view.get_by_role("spinbutton").fill("0.5")
    wait_for_tracks(page, "tracks[0]?.[1] == 0.5")
    type_path(page, 0, "dolly-in:30")
    expect(page.locator("#path-error")).to_contain_text("View 0: dolly-in goes up to 1.15 units")

    type_path(page, 0, "static")
    page.get_by_label("4", exact=True).check()
    expect(page.get_by_label("Path of view 3")).to_be_visible()
    wait_for_tracks(page, "tracks.length == 4")
    get_button(page, "Another synthetic scene").click()
    expect(page.locator("#image")).to_contain_text("scene-1")


def test_errors_hide_temporary_paths_and_typed_text_is_inert(page, tmp_path):
    (notes := tmp_path / "notes.jpg").write_text("1 2 3 4 5 6 7 8 9")
    upload_file(page, "image", notes)
    expect(page.locator("#image-error")).to_have_text(
        "Cannot read the image notes.jpg: it is not an image of a known format."
    )
    path_error = page.locator("#path-error")
    upload_file(page, "view-1", notes.rename(tmp_path / "walk.txt"))
    expect(path_error).to_contain_text("View 1: walk.txt, line 1: 9 values. The formats read are")
    type_path(page, 0, str(write_cameras(preset("static", 2), tmp_path / "private.txt")))
    expect(path_error).to_contain_text(re.compile("View 0: There is no preset.*private.txt"))
    type_path(page, 0, "<b id=typed>pan</b>")
    expect(path_error).to_contain_text("no preset '<b id=typed>pan</b>'")
    assert page.locator("#typed").count() == 0


def test_page_error_omits_hint_and_upload_directory(tmp_path):
    from cavia_jax.web.views import translate_errors

    file = tmp_path / "walk.txt"
    with pytest.raises(CaviaError) as caught, translate_errors(str(file), None, prefix="View 0: "):
        raise CaviaError(f"{file} is invalid. It has no rows.", hint=f"Add --out {tmp_path}.")
    assert caught.value.format_with_hint() == "View 0: walk.txt is invalid. It has no rows."


def test_mobile_preview_fits_keeps_rotation_and_scrolls(browser, server, tmp_path):
    with open_page(browser, server, tmp_path, 390, color_scheme="dark", has_touch=True) as page:
        plot, track = page.locator("#preview svg"), page.locator("#preview .track").first
        touches = page.context.new_cdp_session(page)

        def swipe(right, down):
            plot.scroll_into_view_if_needed()
            box = plot.bounding_box()
            for step, kind in enumerate(["touchStart", *["touchMove"] * 4, "touchEnd"]):
                point = {"x": box["x"] + 99 + step * right, "y": box["y"] + 99 + step * down}
                points = [] if kind == "touchEnd" else [point]
                touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            return box

        before = track.get_attribute("points")
        swipe(20, 0)
        expect(track).not_to_have_attribute("points", before)
        rotated_points = track.get_attribute("points")
        type_path(page, 1, "truck-right:0.5")
        wait_for_tracks(page, "tracks[1]?.[0] == 0.5")
        assert track.get_attribute("points") == rotated_points

        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert np.median(Image.open(io.BytesIO(plot.screenshot())).convert("L")) < 60
        assert plot.evaluate("""svg => {
            const [all, visible] = [svg.getBBox(), svg.viewBox.baseVal];
            return svg.getBoundingClientRect().right <= 390
                && all.x >= visible.x && all.y >= visible.y
                && all.x + all.width <= visible.x + visible.width
                && all.y + all.height <= visible.y + visible.height;
        }""")
        top = swipe(0, 25)["y"]
        moved = f"document.querySelector('#preview svg').getBoundingClientRect().y > {top + 30}"
        page.wait_for_function(moved)


@pytest.mark.slow
def test_latent_model_uses_depth_and_options(browser, latent_model, tmp_path, monkeypatch):
    rng, photo, file = np.random.default_rng(0), tmp_path / "photo.png", tmp_path / "near.npy"
    Image.fromarray(rng.integers(256, size=(30, 40, 3), dtype="u1")).save(photo)
    np.save(file, inverse_depth := np.linspace(1, 3, 30 * 40, dtype="f4").reshape(30, 40))
    requested_models = []
    monkeypatch.setattr(
        depth,
        "_estimate_inverse_depth",
        lambda n, _: requested_models.append(n) or (inverse_depth, False),
    )
    with (
        serve_model(latent_model, tmp_path) as server,
        open_page(browser, server, tmp_path) as page,
    ):
        caption = page.locator("#caption")
        upload_file(page, "image", photo)
        expect(page.locator("#crop")).to_contain_text("16×12")
        page.get_by_text("Seed, steps, size and guidance").click()
        page.get_by_label("Width", exact=True).fill("8")
        expect(page.locator("#crop")).to_contain_text("8×12")
        page.wait_for_function("document.querySelector('#crop img').naturalWidth == 8 * 43")
        crop = read_pixels(page.locator("#crop img"))[::43, ::43]
        np.testing.assert_array_equal(crop, fit_image(read_image(photo), (12, 8)))
        page.get_by_label("number input for Steps").fill("2")
        page.get_by_label("number input for Guidance, last frame").fill("4")
        page.get_by_label("From a file").check()
        upload_file(page, "depth", file)
        expect(page.locator("#depth")).to_contain_text("near")
        page.get_by_label("It holds inverse depth").check()
        get_button(page, "Generate").click()
        expect(caption).to_contain_text("with depth from near.npy")

        options = {"steps": 2, "size": (12, 8), "guidance": (1, 4), "inverse_depth": True}
        paths = ["orbit-left", "orbit-right"]
        expected = Pipeline.load(latent_model)(photo, paths, depth=file, **options)
        assert assert_download_matches(page, expected)["depth"] == "near.npy"
        page.get_by_label("Estimate it").check()
        get_button(page, "Generate").click()
        expect(caption).to_contain_text("with depth from depth-anything")
        assert requested_models == ["depth-anything/Depth-Anything-V2-Small-hf"]


def test_browser_shows_large_video_in_correct_colors(browser, tmp_path):
    write_video(tmp_path / "a.mp4", np.full((2, 768, 1280, 3), (220, 40, 40), np.uint8), 7)
    video, page = base64.b64encode((tmp_path / "a.mp4").read_bytes()).decode(), browser.new_page()
    page.set_content(f'<video autoplay muted loop src="data:video/mp4;base64,{video}">')
    page.wait_for_function("document.querySelector('video').currentTime > 0", polling=100)
    np.testing.assert_allclose(read_pixels(page.locator("video"))[9, 9], (220, 40, 40), atol=3)
    page.close()


def test_server_rejects_other_host_names(server):
    assert server.address.startswith("http://127.0.0.1:")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(server.address + "config") as reply:
        assert json.load(reply)["analytics_enabled"] is False
    with pytest.raises(urllib.error.HTTPError, match="400"):
        direct.open(urllib.request.Request(server.address, headers={"Host": "other.invalid"}))


@pytest.mark.parametrize(
    ("views", "cross_view", "expects_warning"),
    [(2, False, True), (2, True, False), (1, False, False)],
)
def test_caption_warns_of_independent_views(toy_model, views, cross_view, expects_warning):
    from cavia_jax.web.page import _format_caption

    pipeline = Pipeline.load(toy_model, cross_view=cross_view)
    result = pipeline(CASES / "media/truth.png", ["pan-left"] * views, steps=1)
    assert ("may disagree" in _format_caption(result.record)) == expects_warning


@pytest.mark.parametrize("command", ["generate", pytest.param("ui", marks=pytest.mark.slow)])
def test_sigint_during_compilation_exits_cleanly(browser, tmp_path, command):
    (temporary_directory := tmp_path / "tmp").mkdir()
    empty_cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "XLA_FLAGS": ""}
    environment = (
        os.environ | empty_cache | {"JAX_LOG_COMPILES": "1", "TMPDIR": str(temporary_directory)}
    )
    arguments = (
        [CASES / "media/truth.png", "--out", tmp_path / "out"] if command == "generate" else []
    )
    arguments = [sys.executable, "-m", "cavia_jax.cli", command, "--model", "demo", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, env=environment, **output) as run, browser.new_page() as page:
        try:
            for line in run.stdout:
                if address := re.search(r"Open (http://127\S+)", line):
                    page.goto(address[1])
                    get_button(page, "Generate").click()
                if re.search("MLIR module conversion.*_denoise", line):
                    break
            page.wait_for_timeout(500)
            run.send_signal(signal.SIGINT)
            assert run.communicate(timeout=90)[0].endswith("cavia: interrupted\n")
        finally:
            run.kill()
    assert run.returncode == 130
    assert not [
        file for file in temporary_directory.rglob("*") if file.suffix in (".png", ".mp4", ".zip")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--port 70000", "--port must be"), ("--model nowhere", "neither a model folder")],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["ui", *arguments.split()])
