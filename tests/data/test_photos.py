import numpy as np
import pytest
from PIL import ExifTags, Image

from cavia_jax.data.builder import BuildSettings, build_store
from cavia_jax.data.readers import find_scenes
from cavia_jax.errors import CaviaError
from cavia_jax.io.hub import load_processor_and_network

CROPPED_MASK = np.indices((32, 32))[1] >= 8  # `make_mask` after the centre crop


def save_image(file, pixels, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(file, **options)


def make_photo(level=200):
    """Returns a 48×32 photo with a dark band that `make_mask` covers."""
    return np.uint8(level * make_mask()[..., None].repeat(3, axis=-1))


def make_mask():
    return np.indices((32, 48))[1] >= 16


def build_records(source, segmenter=None):
    scenes = find_scenes("photos", source, segmenter)
    settings = BuildSettings(size=(32, 32), test_fraction=0)
    return list(build_store(scenes, source.parent / "set", settings).records("train"))


def test_megascenes_categories_are_scenes_grouped_by_site(tmp_path):
    for directory in (
        "000/007/commons/Arch",
        "000/007/commons/Arch_in_art",
        "000/008/commons/Gate",
    ):
        for name in ("a.jpg", "B.JPG", "c.tif"):
            save_image(tmp_path / "images" / directory / "0/pictures" / name, make_photo())
        (tmp_path / "images" / directory / "0/category.json").write_text("{}")
    groups = [scene.group for scene in find_scenes("photos", tmp_path / "images")]
    assert groups == ["000/007", "000/007", "000/008"]
    records = build_records(tmp_path / "images")
    assert [(r.kind, r.length, r.cameras) for r in records] == [("photos", 3, None)] * 3
    assert records[0].decode_mask(0).all()


@pytest.mark.parametrize(
    ("photos", "mask_file", "values"),
    [
        ("place", "place/masks/a.png", make_mask()),
        ("place", "place/Masks/A.JPG.png", np.uint8(make_mask())),
        ("place/images", "place/masks/a.jpg", make_photo(255)),
        ("place", "place/masks/a.png", np.uint8(255 * make_mask())[::2, ::2]),
    ],
)
def test_masks_are_found_and_cropped_with_photo(tmp_path, photos, mask_file, values):
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    save_image(tmp_path / "all" / photos / "a.jpg", np.rot90(make_photo()), exif=sideways)
    save_image(tmp_path / "all" / photos / "b.png", make_photo())
    save_image(tmp_path / "all" / mask_file, values)
    [record] = build_records(tmp_path / "all")
    np.testing.assert_array_equal(record.decode_mask(0), CROPPED_MASK)
    np.testing.assert_array_equal(record.image(0)[..., 0] > 100, CROPPED_MASK)
    assert record.decode_mask(1).all()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.png", make_mask().T, "not the shape of its photo"),
        ("a_mask.png", make_mask(), "named as a photo"),
    ],
)
def test_mismatched_masks_are_rejected(tmp_path, name, values, message):
    save_image(tmp_path / "place/a.png", make_photo())
    save_image(tmp_path / "place/masks" / name, values)
    with pytest.raises(CaviaError, match=message):
        build_records(tmp_path / "place")


def test_large_scene_is_split_and_corrupt_photo_is_skipped(tmp_path, caplog):
    for index in range(70):
        save_image(tmp_path / f"place/{index}.png", make_photo(3 * index))
    (tmp_path / "place/broken.jpg").write_text("<html>")
    records = build_records(tmp_path / "place")
    levels = [round(r.image(n)[0, -1, 0] / 3) for r in records for n in range(r.length)]
    assert (len(records), sorted(levels)) == (2, list(range(70)))
    assert "broken.jpg" in caplog.text


@pytest.mark.slow
def test_loading_a_model_restores_transformers_logging(tmp_path):
    from transformers import logging

    segmenter = write_segformer(tmp_path / "model", ["wall", "car"])
    expected = logging.get_verbosity(), logging.is_progress_bar_enabled()
    load_processor_and_network(segmenter, "AutoModelForSemanticSegmentation")
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == expected


def test_only_photos_accept_segmenter(tmp_path):
    with pytest.raises(CaviaError, match="photos alone"):
        find_scenes("colmap", tmp_path, "any")


def write_segformer(directory, labels, **options):
    """Saves a tiny SegFormer with the classes `labels`, and returns its path."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [8], "num_attention_heads": [1]}
    config = transformers.SegformerConfig(
        num_encoder_blocks=1, patch_sizes=[3], strides=[2], mlp_ratios=[1], **sizes
    )
    config.update({"decoder_hidden_size": 8, "id2label": dict(enumerate(labels))})
    network = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessorPil(size={"height": 48, "width": 48})
    # Its last layer is set to give class 1 where the test photo is dark, and class 0 elsewhere.
    features = []
    network.decode_head.classifier.register_forward_pre_hook(lambda _, x: features.append(x[0]))
    with torch.no_grad():
        network(**processor(images=make_photo(), return_tensors="pt"))
        dark, light = features[0][0, :, 12, 3], features[0][0, :, 12, 20]
        direction = 20 * (dark - light) / (dark - light).square().sum()
        classifier = network.decode_head.classifier
        classifier.weight.zero_()[1, :, 0, 0] = direction
        classifier.bias.zero_()[1] = -direction @ (dark + light) / 2
    (network.segformer if options.get("headless") else network).save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


@pytest.mark.slow
def test_segmenter_masks_people_without_supplied_mask(tmp_path):
    segmenter = write_segformer(tmp_path / "model", ["wall", "Person;individual"])
    for name in ("a.png", "b.png"):
        save_image(tmp_path / "place" / name, make_photo())
    save_image(tmp_path / "place/masks/b.png", ~make_mask())
    [record] = build_records(tmp_path / "place", segmenter)
    assert np.mean(record.decode_mask(0) == CROPPED_MASK) > 0.9
    np.testing.assert_array_equal(record.decode_mask(1), ~CROPPED_MASK)


@pytest.mark.slow
def test_unusable_segmenter_is_rejected_early(tmp_path):
    (tmp_path / "empty").mkdir()
    invalid_segmenters = {
        "no class of people": write_segformer(tmp_path / "indoors", ["wall", "carpet"]),
        "not trained for this: it lacks decode_head": write_segformer(
            tmp_path / "trunk", ["wall", "car"], headless=True
        ),
        "Cannot load": str(tmp_path / "empty"),
    }
    for message, segmenter in invalid_segmenters.items():
        with pytest.raises(CaviaError, match=message):
            find_scenes("photos", tmp_path, segmenter)
