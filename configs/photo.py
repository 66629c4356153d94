"""The default model: it draws what a warped photo does not show. From scratch, on synthetic rooms.

cavia train --config=photo
"""

from ml_collections import ConfigDict

from cavia_jax.configs import demo


def get_config() -> ConfigDict:
    config = demo.get_config()
    config.sources = {"synthetic-rooms": 1.0}
    config.switches.warp = config.inpaints = True
    config.update(steps=6000, batch_size=4, checkpoint_every=500, loader_threads=1)
    # Four frames at this size move by about as many pixels a frame as 14 do at 256.
    config.update(size=(80, 80), frames=4)
    # Attention runs only in the middle, at a sixteenth of the side, which a CPU can afford.
    config.unet.update(widths=(64, 64, 96), heads=(1, 1, 2), attention=(False, False, False))
    config.unet.layers_per_block = 0
    config.optimizer.learning_rate = 3e-3
    config.noise.sigma.update(mean=0.7, std=1.8)
    config.noise.image_dropout = 0.02
    # More steps add blotches of colour, since so small a model cannot draw coarse structure.
    config.sampling.update(frames=14, longer_side=256, steps=2, noise_range=(40.0, 0.15))
    return config
