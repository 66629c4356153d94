"""Builds a camera from nine controls, for the presets and the synthetic scenes' random paths."""

from typing import Any

# Positive is right, up, clockwise, forward or in. Angles are degrees; zoom counts doublings.
CONTROLS = ("pan", "tilt", "roll", "truck", "pedestal", "dolly", "zoom", "orbit", "arc")
PIVOT_DEPTH = 3.0  # orbits and arcs circle the point this far ahead of the first camera
FIELD_OF_VIEW = 60.0  # degrees across the longer side, before zooming


def controls_to_camera(controls: Any) -> tuple[Any, Any]:
    """Returns poses [..., 4, 4] and a square image's intrinsics [..., 3, 3].

    `controls` is a NumPy or JAX array [..., 9], in the order of `CONTROLS`.
    """
    xp = controls.__array_namespace__()
    pan, tilt, roll, truck, pedestal, dolly, zoom, orbit, arc = xp.moveaxis(controls, -1, 0)

    def make_matrix(*rows: tuple[Any, ...]) -> Any:
        """Stacks `rows` of scalars or arrays into matrices with the batch shape of `pan`."""
        entries = xp.stack([entry + 0 * pan for row in rows for entry in row], axis=-1)
        return entries.reshape(*pan.shape, len(rows), -1)

    def make_rotation(axis: str, degrees: Any) -> Any:
        cos, sin = xp.cos(xp.radians(degrees)), xp.sin(xp.radians(degrees))
        rows = {
            "x": ((1, 0, 0, 0), (0, cos, -sin, 0), (0, sin, cos, 0)),
            "y": ((cos, 0, sin, 0), (0, 1, 0, 0), (-sin, 0, cos, 0)),
            "z": ((cos, -sin, 0, 0), (sin, cos, 0, 0), (0, 0, 1, 0)),
        }[axis]
        return make_matrix(*rows, (0, 0, 0, 1))

    def make_translation(x: Any, y: Any, z: Any) -> Any:
        return make_matrix((1, 0, 0, x), (0, 1, 0, y), (0, 0, 1, z), (0, 0, 0, 1))

    around_pivot = (
        make_translation(0, 0, PIVOT_DEPTH) @ make_rotation("y", -orbit) @ make_rotation("x", -arc)
    )
    orientation = make_rotation("y", pan) @ make_rotation("x", tilt) @ make_rotation("z", roll)
    pose = around_pivot @ make_translation(truck, -pedestal, dolly - PIVOT_DEPTH) @ orientation
    focal_length = 2**zoom * 0.5 / xp.tan(xp.radians(FIELD_OF_VIEW / 2))
    return pose, make_matrix((focal_length, 0, 0.5), (0, focal_length, 0.5), (0, 0, 1))
