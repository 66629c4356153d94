"""What `dir`, `help` and a type checker see of the package."""

import inspect
import pydoc

import pytest

import cavia_jax
from cavia_jax.keyframes import pipeline as keyframes
from cavia_jax.multiview import pipeline as multiview


def test_dir_and_help_show_public_names():
    assert {"Pipeline", "read_cameras"} <= set(dir(cavia_jax))
    text = pydoc.render_doc(cavia_jax, renderer=pydoc.plaintext)
    assert "class Pipeline(" in text
    assert "read_cameras(" in text


@pytest.mark.parametrize(
    ("options", "make_request"),
    [
        (multiview.GenerationOptions, multiview.make_request),
        (keyframes.InterpolationOptions, keyframes.make_request),
    ],
)
def test_typed_options_match_make_request(options, make_request):
    expected = {
        name: parameter.annotation
        for name, parameter in inspect.signature(make_request).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name != "scene_depth"  # evaluation's own
    }
    assert options.__annotations__ == expected
