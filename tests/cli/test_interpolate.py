import json
import re

import numpy as np
import pytest
from PIL import ExifTags, Image

from cavia_jax.cli import main
from cavia_jax.keyframes.pipeline import Interpolator
from cavia_jax.sampling.result import Result
from cavia_jax.weights.finding import open_model
from tests.keyframes import tiny

PHOTOS = tiny.sample_pixels(5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It takes three keyframes at once."""
    keys = {"interpolation.keyframes": (2, 3), "sampling.steps": 2}
    return tiny.write_model(tmp_path_factory.mktemp("model"), **keys)


@pytest.fixture
def interpolate(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pixels in zip("abcde", PHOTOS, strict=True):
        Image.fromarray(pixels).save(f"{name}.png")
    Image.fromarray(np.indices((16, 16))[0] >= 6).save("top.png")
    Image.new("1", (16, 16)).save("black.png")
    Image.new("1", (16, 32), 1).save("tall.png")

    def run(arguments, output_directory="out"):
        main(["interpolate", f"--model={model}", f"--out={output_directory}", *arguments.split()])
        return Result.load(output_directory)

    return run


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_photos_become_keyframes_of_result(interpolate, tmp_path, count):
    result = interpolate(" ".join(f"{name}.png" for name in "abcde"[:count]))
    assert result.frames.shape == (1, 16 * (count - 1) + 1, 16, 16, 3)
    assert list(result.keyframes) == list(range(0, 16 * count, 16))
    np.testing.assert_array_equal(result.frames[0, ::16], PHOTOS[:count])
    assert {f.name for f in (tmp_path / "out").iterdir()} == {
        "frames",
        "grid.gif",
        "run.json",
        "view_0.mp4",
    }


def test_photos_may_differ_in_size_and_orientation(interpolate):
    Image.fromarray(np.pad(PHOTOS[0], ((0, 0), (6, 6), (0, 0)))).save("wide.png")
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    tall = np.pad(PHOTOS[1], ((3, 3), (0, 0), (0, 0)))
    Image.fromarray(np.rot90(tall)).save("turned.png", exif=sideways)
    actual, plain = interpolate("wide.png turned.png"), interpolate("a.png b.png", "plain")
    np.testing.assert_array_equal(actual.frames, plain.frames)


def test_record_reproduces_result(interpolate, tmp_path):
    result = interpolate("a.png b.png --lighting c.png --seed 7 --steps 3 --guidance 2")
    record = json.loads((tmp_path / "out/run.json").read_text())
    options = {key: record[key] for key in ("lighting", "masks", "seed", "steps", "guidance")}
    interpolator = Interpolator.load(record["model"]["path"])
    np.testing.assert_array_equal(interpolator(record["photos"], **options).frames, result.frames)
    for change in ({"seed": 8}, {"steps": 2}, {"guidance": 1.5}, {"lighting": None}):
        assert (interpolator(record["photos"], **options | change).frames != result.frames).any()


def test_lighting_defaults_to_first_photo(interpolate):
    lit = interpolate("a.png b.png --lighting a.png", "lit")
    np.testing.assert_array_equal(interpolate("a.png b.png").frames, lit.frames)


def test_masked_pixels_do_not_affect_generated_frames(interpolate):
    Image.fromarray(np.concatenate([PHOTOS[4, :6], PHOTOS[0, 6:]])).save("crowded.png")
    masks = "--mask top.png --mask top.png"
    empty, crowded = (interpolate(f"{n}.png b.png {masks}", n).frames for n in ("a", "crowded"))
    np.testing.assert_array_equal(empty[0, 1:], crowded[0, 1:])


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("a.png", "2 to 5 photos, not 1"),
        ("a.png " * 6, "2 to 5 photos, not 6"),
        ("a.png absent.png", "Cannot read the image absent.png"),
        ("a.png b.png --lighting .", "Cannot read the image"),
        ("a.png b.png --mask top.png", "one mask for each"),
        ("a.png b.png --mask top.png --segmenter any", "not both"),
        ("a.png b.png --mask top.png --mask black.png", "photo 2 leaves none"),
        ("a.png b.png --mask top.png --mask tall.png", "tall.png is 16×32"),
        ("a.png b.png --steps 0", "steps must be"),
        ("a.png b.png --seed -1", "seed must be"),
        ("a.png b.png --guidance nan", "guidance must be"),
        ("a.png b.png --out .", "not an empty directory"),
        ("a.png b.png --model nowhere", "does not exist"),
        (f"a.png b.png --model {open_model('demo').path}", "takes one image"),
        ("a.png b.png --frames 9", "--frames needs a --model that follows cameras"),
        ("a.png b.png --model photo --lighting a.png", "--lighting needs a --model that is"),
        ("a.png b.png --model photo", "No camera was found for a.png, b.png"),
    ],
)
def test_bad_input_exits_with_one_line_and_no_files(interpolate, tmp_path, arguments, advice):
    with pytest.raises(SystemExit, match=re.escape(advice)) as exit_info:
        interpolate(arguments)
    assert "\n" not in exit_info.value.code
    assert not (tmp_path / "out").exists()


def test_generate_refers_keyframe_model_to_interpolate(interpolate, model):
    with pytest.raises(SystemExit, match="`cavia interpolate`"):
        main(["generate", "a.png", f"--model={model}", "--out=out"])
