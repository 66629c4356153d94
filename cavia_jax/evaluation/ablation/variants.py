"""The four models of the paper's table 4, and the warp. Each adds one part to the one before."""

from typing import NamedTuple

from cavia_jax.models.config import Switches


class Variant(NamedTuple):
    """One row of the ablation: its label in the table, and the model's switches."""

    label: str
    switches: Switches


VARIANTS = {
    "no_plucker": Variant("w/o Plücker", Switches(pose_vector=True)),
    "no_cross_frame": Variant("w/o cross-frame", Switches(plucker=True)),
    "no_cross_view": Variant("w/o cross-view", Switches(plucker=True, cross_frame=True)),
    "full": Variant("Full", Switches(plucker=True, cross_frame=True, cross_view=True)),
    "warp": Variant("Full, with the warp", Switches(True, True, True, warp=True)),
}
