import itertools

import numpy as np
import pytest

from cavia_jax import Pipeline
from cavia_jax.data.synthetic.held_out import iterate_test_scenes
from cavia_jax.data.synthetic.scene import BALL_COUNT
from cavia_jax.evaluation.ablation import scores
from cavia_jax.evaluation.ablation.scores import SceneVideos
from tests.commands import run_cavia


def test_true_motion_is_recovered_from_ray_traced_views():
    errors = []
    for example in itertools.islice(iterate_test_scenes(3, (16, 16)), 6):
        actual = scores.classify_motions(example.scene, example.cameras, example.frames[None])[0]
        expected = np.column_stack([example.scene.slide, example.scene.hop])[:BALL_COUNT]
        errors.append(np.linalg.norm(actual - expected, axis=-1))
    # Half a step between two of the eight headings is 0.15; a wrong class is 0.25 or more.
    assert np.mean(np.array(errors) < 0.25) > 0.85


def test_agreement_matches_hand_computed_values():
    rest, hop = scores.CANDIDATE_MOTIONS[:2]

    def get_agreement(*scenes):
        return scores.estimate_motion_agreement(np.array(scenes)[..., None, :]).value

    alike, opposed = [[hop, hop], [rest, rest]], [[hop, rest], [hop, rest]]
    assert get_agreement(alike, alike) == 100
    assert get_agreement(opposed, opposed) == 0
    assert get_agreement(alike, opposed) == pytest.approx(50)
    assert get_agreement([[rest, rest]] * 2, [[hop, hop]] * 2) == 0  # the same, whatever the seed


@pytest.mark.slow
def test_demo_views_agree_only_with_cross_view_attention():
    examples = list(itertools.islice(iterate_test_scenes(14, (64, 64)), 6))
    on, off = (
        SceneVideos.from_pipeline(pipeline, examples).estimate_agreement().value
        for pipeline in (Pipeline.load("demo"), Pipeline.load("demo", cross_view=False))
    )
    print(on, off)
    assert on > 60 > 35 > off


@pytest.mark.slow
def test_trained_views_agree_only_with_cross_view_attention(tmp_path):
    """Trains two variants of the default study, whose figures are in docs/ablations.md."""
    examples = list(itertools.islice(iterate_test_scenes(3, (16, 16), single_ball=True), 64))
    agreements = []
    for cross_view in ("true", "false"):
        workdir, switch = tmp_path / cross_view, f"--config.switches.cross_view={cross_view}"
        run_cavia("train", "--config=ablation_small", switch, "--workdir", workdir)
        agreements.append(
            SceneVideos.from_pipeline(Pipeline.load(workdir), examples).estimate_agreement().value
        )
    print(agreements)
    assert agreements[0] > 40 > 20 > agreements[1]


def test_matched_motion_psnr_depends_on_cameras_not_motion():
    examples = list(itertools.islice(iterate_test_scenes(3, (16, 16), single_ball=True), 8))
    videos = SceneVideos.from_ray_tracer(examples).videos
    true_motion_psnr, other_motion_psnr = (
        SceneVideos(videos, examples).compute_matched_motion_psnr().mean((0, 2, 3))
    )
    swapped = SceneVideos(videos[:, :, ::-1], examples).compute_matched_motion_psnr().mean()
    assert min(true_motion_psnr, other_motion_psnr) > swapped + 4
    assert (
        SceneVideos(videos[:, 1:], examples).compute_pixel_scores()["psnr"].mean()
        < other_motion_psnr - 4
    )
    assert SceneVideos(videos, examples).estimate_agreement().value > 85
    videos[:, :, 1] = videos[:, ::-1, 1].copy()
    assert SceneVideos(videos, examples).estimate_agreement().value == 0
