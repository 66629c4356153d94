"""Translates a ModelConfig into the configs of diffusers and transformers."""

import dataclasses
from typing import Any

from cavia_jax.models import clip
from cavia_jax.models.config import ModelConfig
from cavia_jax.weights.converters.svd_sources import DIFFUSERS_CLASSES


def make_network_configs(config: ModelConfig) -> dict[str, dict[str, Any]]:
    """Returns the constructor arguments of the "unet", the "vae" and the "image_encoder"."""
    unet, vae, encoder = config.unet, config.autoencoder, config.clip
    assert vae
    assert encoder
    prefixes = ["CrossAttn" if has_attention else "" for has_attention in unet.attention]
    return {
        "unet": {
            "in_channels": 2 * vae.latent_channels,
            "out_channels": vae.latent_channels,
            "down_block_types": [f"{prefix}DownBlockSpatioTemporal" for prefix in prefixes],
            "up_block_types": [f"{prefix}UpBlockSpatioTemporal" for prefix in reversed(prefixes)],
            "block_out_channels": unet.widths,
            "num_attention_heads": unet.heads,
            "layers_per_block": unet.layers_per_block,
            "transformer_layers_per_block": unet.transformer_depth,
            "cross_attention_dim": encoder.projection_width,
            "addition_time_embed_dim": unet.id_features,
            "projection_class_embeddings_input_dim": 3 * unet.id_features,
            "num_frames": config.settings.frames,
            "sample_size": config.settings.size[0] // config.pixels_per_latent,
        },
        "vae": {
            "down_block_types": ["DownEncoderBlock2D"] * len(vae.widths),
            "block_out_channels": vae.widths,
            "layers_per_block": vae.layers_per_block,
            "latent_channels": vae.latent_channels,
            "scaling_factor": vae.scaling_factor,
        },
        "image_encoder": {
            "hidden_size": encoder.width,
            "intermediate_size": encoder.mlp_width,
            "num_hidden_layers": encoder.layers,
            "num_attention_heads": encoder.heads,
            "image_size": encoder.image_size,
            "patch_size": encoder.patch_size,
            "projection_dim": encoder.projection_width,
            "hidden_act": "quick_gelu" if encoder.quick_gelu else "gelu",
        },
    }


def make_json_files(config: ModelConfig) -> dict[str, dict[str, Any]]:
    """Returns the contents of each JSON file of a diffusers pipeline, by relative path."""
    networks = make_network_configs(config)
    settings = config.settings
    return {
        "model_index.json": {
            "_class_name": "StableVideoDiffusionPipeline",
            **{part: ["diffusers", name] for part, name in DIFFUSERS_CLASSES.items()},
            "scheduler": ["diffusers", "EulerDiscreteScheduler"],
            "image_encoder": ["transformers", "CLIPVisionModelWithProjection"],
            "feature_extractor": ["transformers", "CLIPImageProcessor"],
        },
        **{
            f"{part}/config.json": {"_class_name": name, **networks[part]}
            for part, name in DIFFUSERS_CLASSES.items()
        },
        "image_encoder/config.json": {
            "model_type": "clip_vision_model",
            **networks["image_encoder"],
        },
        "feature_extractor/preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            "image_mean": clip.MEAN.tolist(),
            "image_std": clip.STD.tolist(),
        },
        "scheduler/scheduler_config.json": {
            "_class_name": "EulerDiscreteScheduler",
            "prediction_type": "v_prediction",
            "use_karras_sigmas": True,
            "sigma_max": settings.noise_range[0],
            "sigma_min": settings.noise_range[1],
            "timestep_type": "continuous",
            "timestep_spacing": "leading",
            "steps_offset": 1,
        },
        "cavia.json": {
            "switches": dataclasses.asdict(config.switches),
            "defaults": {
                "height": settings.size[0],
                "width": settings.size[1],
                "num_inference_steps": settings.steps,
                "min_guidance_scale": settings.guidance[0],
                "max_guidance_scale": settings.guidance[1],
                "fps": settings.fps,
                "motion_bucket_id": settings.motion_id,
                "noise_aug_strength": settings.cond_aug,
            },
        },
    }
