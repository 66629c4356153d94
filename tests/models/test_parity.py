"""Tests the networks against diffusers, in float32, on weights that went through the converter."""

import dataclasses
from types import SimpleNamespace

import diffusers
import flax.linen as nn
import jax
import numpy as np
import pytest
import torch
from einops import rearrange
from flax.traverse_util import flatten_dict, unflatten_dict
from PIL import Image
from transformers import CLIPImageProcessor

from cavia_jax import Pipeline
from cavia_jax.cli import main
from cavia_jax.diffusion.sampling_plan import resolve_sampling
from cavia_jax.io.media import fit_image, read_image
from cavia_jax.models import clip
from cavia_jax.models.config import ModelConfig, Switches
from cavia_jax.models.layers import GroupNorm, LayerNorm
from cavia_jax.models.model import Model
from cavia_jax.multiview import generation
from cavia_jax.multiview.conditioning import ConditioningInputs
from cavia_jax.multiview.config import NoiseConfig
from cavia_jax.multiview.objective import NoisedClips, Objective
from cavia_jax.sampling.jit_cache import decode_frames
from cavia_jax.weights.converters import reference
from cavia_jax.weights.converters.conversion import import_tensor
from cavia_jax.weights.converters.svd_names import Layout
from cavia_jax.weights.converters.verify import compute_relative_error
from cavia_jax.weights.folder import get_tensor_shapes
from tests import svd

CAVIA = Switches(plucker=True, cross_frame=True, cross_view=True)


def assert_matches(actual, torch_network, label):
    error = compute_relative_error(actual, torch_network)
    print(f"{label}: {error:.1e}")
    assert error < 1e-4


def make_both_unets(switches, shape):
    params = svd.get_converted_model().load(np.float32)
    ray_kernel = 0.1 * svd.sample_normal(32, 3, 3, 6)
    params["unet"]["conv_rays"]["kernel"] = ray_kernel
    torch_network = svd.make_random_network("unet")
    reference.patch_unet_for_cavia(torch_network, switches, shape, ray_kernel)
    return Model(dataclasses.replace(svd.CONFIG, switches=switches)), params, torch_network


def convert_tensors(tensors, prefix, network, config=svd.CONFIG):
    """Converts the `tensors` of `network` from diffusers' names and axis order to Flax's."""
    source = SimpleNamespace(
        config=config,
        layout=Layout.DIFFUSERS,
        read=lambda name: tensors[name.removeprefix(prefix)].numpy(),
    )
    shapes = {n: s for n, s in get_tensor_shapes(config).items() if n.startswith(network)}
    return {name: import_tensor(source, name, shape) for name, shape in shapes.items()}


def test_verify_passes_for_every_network(capsys):
    main(
        [
            "convert",
            str(svd.get_diffusers_directory()),
            f"--out={svd.get_converted_model().path}",
            "--verify",
        ]
    )
    report = capsys.readouterr().out
    errors = [float(line.split()[-2]) for line in report.splitlines() if "differs" in line]
    print(report)
    assert len(errors) == 4
    assert 0 < max(errors) < 1e-4


@pytest.mark.parametrize(
    "switches", [Switches(), Switches(cross_frame=True), Switches(cross_view=True), CAVIA], ids=str
)
def test_unet_matches_diffusers(switches):
    inputs = svd.make_unet_inputs()
    model, params, torch_network = make_both_unets(switches, inputs[0].shape)
    with torch.no_grad():
        expected = reference.predict_raw_output(torch_network, *svd.to_torch(*inputs))
    assert_matches(jax.jit(model.predict)(params, *inputs), expected, "UNet")


@pytest.mark.parametrize(
    "remat", [True, "matmuls", pytest.param("attention", marks=pytest.mark.slow)]
)
def test_loss_and_gradients_match_diffusers(remat):
    clean, sigma, conditions = svd.make_unet_inputs()
    noise = svd.sample_normal(*clean.shape, seed=1)
    model, params, torch_network = make_both_unets(CAVIA, clean.shape)
    expected_loss = reference.compute_loss(
        torch_network, *svd.to_torch(clean, noise, sigma, conditions)
    )
    expected_loss.backward()
    tensors = {name: weight.grad for name, weight in torch_network.named_parameters()}
    tensors["conv_in.weight"], rays = tensors["conv_in.weight"].split(8, dim=1)
    expected = convert_tensors(tensors, "unet.", "unet")
    expected["unet/conv_rays/kernel"] = rearrange(rays, "o i h w -> o h w i").numpy()

    objective = Objective(dataclasses.replace(model, remat=remat), NoiseConfig())
    example = NoisedClips(clean, noise, sigma, conditions)
    loss, grads = jax.jit(jax.value_and_grad(objective.loss))({"unet": params["unet"]}, example)

    assert_matches(loss, expected_loss.detach(), "loss")
    actual = flatten_dict(grads, sep="/")
    flat = [
        np.concatenate([np.ravel(tree[name]) for name in expected]) for tree in (actual, expected)
    ]
    assert_matches(*flat, "all gradients")
    # A bias just before a one-channel norm group has no gradient but rounding, hence the floor.
    floor = 1e-7 * np.linalg.norm(flat[1])
    for name, value in expected.items():
        assert np.linalg.norm(actual[name] - value) < 1e-4 * np.linalg.norm(value) + floor, name
    unused = [
        grad for name, grad in tensors.items() if "attn2.to_q" in name or "attn2.to_k" in name
    ]
    assert max(grad.norm() for grad in unused) < floor


def test_guided_sampling_matches_diffusers_pipeline():
    scheduler = diffusers.EulerDiscreteScheduler(
        prediction_type="v_prediction",
        use_karras_sigmas=True,
        sigma_min=0.002,
        sigma_max=700.0,
        timestep_type="continuous",
        timestep_spacing="leading",
    )
    networks = {part: svd.make_random_network(part) for part in ("unet", "vae", "image_encoder")}
    torch_network = diffusers.StableVideoDiffusionPipeline(
        **networks, scheduler=scheduler, feature_extractor=CLIPImageProcessor()
    )
    torch_network.set_progress_bar_config(disable=True)
    # Its resize is fixed at 224, which the small CLIP cannot take.
    torch_network._encode_image = lambda *_: torch.cat([0 * embedding, embedding])[:, None]
    image = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    noise = svd.sample_normal(1, 3, 8, 12, 4)
    with torch.no_grad():
        embedding = reference.embed_image(
            torch_network.image_encoder, torch.tensor(image)[None] / 127.5 - 1
        )
        latents = torch_network(
            Image.fromarray(image),
            height=16,
            width=24,
            max_guidance_scale=2.5,
            noise_aug_strength=0.1,
            generator=torch.Generator().manual_seed(5),
            latents=torch.tensor(noise).permute(0, 1, 4, 2, 3),
            output_type="latent",
        ).frames
        expected = rearrange(
            torch_network.decode_latents(latents, 3), "v c f h w -> v f h w c"
        ).numpy()
    image_noise = torch.randn(1, 3, 16, 24, generator=torch.Generator().manual_seed(5))

    pipeline = Pipeline.load(svd.get_converted_model().path)
    cameras = np.broadcast_to(np.eye(4, dtype=np.float32), (1, 1, 3, 4, 4))
    conditions = generation.encode_conditions(
        pipeline.model,
        pipeline.params,
        ConditioningInputs(image[None], cameras, cameras[..., :3, :3]),
        np.float32([0.1]),
        image_noise.permute(0, 2, 3, 1).numpy(),
    )
    sampled = generation.sample_latents(
        pipeline.model,
        pipeline.params,
        conditions,
        noise[None],
        resolve_sampling(pipeline.model.config, "default", 25, (1.0, 2.5)),
    )
    assert_matches(sampled[0], latents.permute(0, 1, 3, 4, 2), "25 guided steps")
    assert_matches(
        jax.jit(pipeline.model.decode)(pipeline.params, sampled[0]), expected, "decoded pixels"
    )
    frames = decode_frames(pipeline.model, pipeline.params, sampled)[0]
    assert np.abs(frames - np.clip((expected + 1) * 127.5, 0, 255)).max() < 0.51


@pytest.mark.parametrize("size", [(256, 256), (576, 1024), (100, 700)])
def test_clip_resize_matches_diffusers(size):
    pixels = np.tanh(svd.sample_normal(1, *size, 3))
    identity = lambda x: SimpleNamespace(image_embeds=x.permute(0, 2, 3, 1))  # noqa: E731
    identity.config, identity.dtype = SimpleNamespace(image_size=224), torch.float32
    expected = reference.embed_image(identity, torch.tensor(pixels))
    assert_matches(clip.preprocess_images(jax.numpy.asarray(pixels), 224), expected, "resize")


def test_norm_epsilons_match_original_svd():
    norms = {}

    def record_norm(call, args, kwargs, context):
        module = context.module
        if isinstance(module, GroupNorm | LayerNorm):
            norms[module.path] = (type(module), module.epsilon)
        return call(*args, **kwargs)

    for init in (Model(svd.CONFIG).init, Model(svd.CONFIG).init_frozen):
        norms.clear()
        with nn.intercept_methods(record_norm):
            jax.eval_shape(init, jax.random.key(0))
        assert norms
        for path, (cls, epsilon) in norms.items():
            if cls is LayerNorm:
                assert epsilon == 1e-5, path
            elif init.__name__ == "init":  # the UNet
                assert epsilon == (1e-6 if path[0].endswith("transformer") else 1e-5), path
            else:
                assert epsilon == (1e-5 if "temporal" in path else 1e-6), path


@pytest.mark.slow
def test_full_width_unet_matches_diffusers():
    config = ModelConfig(switches=CAVIA)
    inputs = svd.make_unet_inputs(batch=1, height=16, width=16, context=1024)
    torch_network = svd.make_random_network("unet", config)
    params = convert_tensors(torch_network.state_dict(), "unet.", "unet", config)
    params["unet/conv_rays/kernel"] = ray_kernel = 0.1 * svd.sample_normal(320, 3, 3, 6)
    reference.patch_unet_for_cavia(torch_network, CAVIA, inputs[0].shape, ray_kernel)
    with torch.no_grad():
        expected = reference.predict_raw_output(torch_network, *svd.to_torch(*inputs))
    del torch_network
    params = unflatten_dict({name: jax.device_put(params.pop(name)) for name in list(params)}, "/")
    assert_matches(jax.jit(Model(config).predict)(params, *inputs), expected, "full-width UNet")


@pytest.mark.slow
def test_pretrained_encoder_matches_diffusers_on_photo(samples):
    torch_network = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval()
    config = ModelConfig(svd.CONFIG.unet, clip=None)
    params = unflatten_dict(
        convert_tensors(torch_network.state_dict(), "vae.", "encoder", config), "/"
    )
    photo = read_image(samples / "landmark/sacre_coeur/03903474_1471484089.jpg")
    pixels = np.float32(fit_image(photo, (256, 384))[None] / 127.5 - 1)
    with torch.no_grad():
        expected_mean, expected_std = reference.encode_pixels(
            torch_network, torch.tensor(pixels)
        ).split(4, dim=-1)
    mean, std = jax.jit(Model(config).encode)(params, pixels)
    assert_matches(mean, expected_mean, "real encoder's mean")
    assert_matches(std, expected_std, "real encoder's deviation")
