"""Cavia in diffusers: SVD's pipeline with rays, cross-frame attention and cross-view attention.

This file stands alone, beside the weights. It needs torch, diffusers and transformers.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import StableVideoDiffusionPipeline
from diffusers.models.attention_processor import AttnProcessor2_0
from PIL import Image, ImageOps
from safetensors.torch import load_file


class Cavia:
    """Runs the exported model in `folder`. `options` are passed to `from_pretrained`.

    The `pipeline` attribute is the diffusers pipeline, which can be moved to a device or offloaded.
    """

    def __init__(self, folder: str | Path = Path(__file__).parent, **options: Any) -> None:
        self.pipeline = StableVideoDiffusionPipeline.from_pretrained(folder, **options)
        self.config = json.loads(Path(folder, "cavia.json").read_text())
        self.ray_kernel = load_file(Path(folder, "cavia.safetensors"))["conv_rays.weight"]
        self.rays = torch.zeros(0)  # [view, frame, 6, h, w], of the call in progress
        self.attend = AttnProcessor2_0()
        unet, switches = self.pipeline.unet, self.config["switches"]
        if switches["plucker"]:
            unet.conv_in.register_forward_hook(self._add_rays)
        for name, module in unet.named_modules():
            if isinstance(module, torch.nn.GroupNorm) and ".resnets." in name:
                module.eps = 1e-5  # Stability's value, with which the model was trained
            elif name.endswith("attn1") and "temporal" in name and switches["cross_frame"]:
                module.set_processor(self._attend_across_frames)
            elif name.endswith("attn1") and "temporal" not in name and switches["cross_view"]:
                module.set_processor(self._attend_across_views)

    def __call__(
        self, image: Image.Image, camera_to_world: Any, intrinsics: Any, **options: Any
    ) -> np.ndarray:
        """Generates one video of `image` for each camera path.

        Args:
            image: the input image.
            camera_to_world: poses [view, frame, 4, 4] with OpenCV axes, in the model's units. Each
                path starts at the identity.
            intrinsics: [view, frame, 3, 3] or [3, 3], in fractions of the output's width and
                height.
            **options: passed to the diffusers pipeline.

        Returns:
            Uint8 frames [view, frame, height, width, 3].
        """
        options = self.config["defaults"] | options
        height, width = options["height"], options["width"]
        pixels_per_latent = self.pipeline.vae_scale_factor
        self.rays = plucker_rays(
            camera_to_world, intrinsics, height // pixels_per_latent, width // pixels_per_latent
        )
        upright = ImageOps.exif_transpose(image).convert("RGB")
        videos = self.pipeline(
            ImageOps.fit(upright, (width, height), Image.Resampling.LANCZOS),
            num_videos_per_prompt=self.rays.shape[0],
            num_frames=self.rays.shape[1],
            output_type="np",
            **options,
        ).frames
        return np.rint(255 * videos).astype(np.uint8)

    def _add_rays(self, _conv: Any, _inputs: Any, output: Any) -> Any:
        """Adds the convolved rays to the `output` of conv_in, as a forward hook."""
        rays = self.rays.flatten(0, 1).to(output)
        ray_features = torch.nn.functional.conv2d(rays, self.ray_kernel.to(output), padding=1)
        # guidance doubles the batch
        return output + ray_features.repeat(len(output) // len(ray_features), 1, 1, 1)

    def _attend_across_frames(self, attn: Any, tokens: Any, **_: Any) -> Any:
        """Attends over all frames and pixels of a clip. `tokens` is [(clip pixel), frame, c]."""
        clip_count = len(self.rays) * (1 + bool(self.pipeline.do_classifier_free_guidance))
        return self.attend(attn, tokens.reshape(clip_count, -1, tokens.shape[-1])).reshape(
            tokens.shape
        )

    def _attend_across_views(self, attn: Any, tokens: Any, **_: Any) -> Any:
        """Attends over all views of a frame. `tokens` is [(sample view frame), pixel, c]."""
        by_frame = tokens.unflatten(0, (-1, *self.rays.shape[:2])).transpose(1, 2)
        attended = self.attend(attn, by_frame.flatten(2, 3).flatten(0, 1))
        return attended.reshape(by_frame.shape).transpose(1, 2).reshape(tokens.shape)


def plucker_rays(camera_to_world: Any, intrinsics: Any, height: int, width: int) -> Any:
    """Returns the rays (d, o × d) through the pixel centres, as [view, frame, 6, height, width]."""
    poses, intrinsics_array = np.asarray(camera_to_world, float), np.asarray(intrinsics, float)
    u, v = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    points = np.stack([u, v, np.ones_like(u)]).reshape(3, -1)
    directions = poses[..., :3, :3] @ np.linalg.inv(intrinsics_array) @ points
    directions /= np.linalg.norm(directions, axis=-2, keepdims=True)
    moments = np.cross(poses[..., :3, 3:], directions, axis=-2)
    rays = np.concatenate([directions, moments], axis=-2)
    return torch.tensor(rays, dtype=torch.float32).unflatten(-1, (height, width))
