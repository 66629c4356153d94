"""The formats that `cavia data build` reads. The command line imports this, so it stays light."""

from typing import NamedTuple


class Format(NamedTuple):
    """A data set format and its reader."""

    module: str  # in readers/, with a function `iterate_scenes(source)`
    layout: str  # what the source must hold
    max_frames: int = 300  # longer videos are cut


_COLMAP = Format("colmap", "directories with images/ and sparse/0/")
FORMATS = {
    "re10k": Format("re10k", "camera files (.txt) with videos or directories of frames"),
    "pixelsplat": Format("pixelsplat", "chunks (.torch) in train/ and test/"),
    "dl3dv": Format(
        "nerfstudio", "directories with transforms.json and images_8/ or the like", 128
    ),
    "co3d": Format("co3d", "category directories with frame_annotations.jgz and their sequences"),
    "mvimgnet": _COLMAP,
    "wildrgbd": Format("wildrgbd", "scene directories with rgb/, metadata and cam_poses.txt"),
    "colmap": _COLMAP,
    "nerfstudio": Format("nerfstudio", "directories with transforms.json and its images"),
    "photos": Format("photos", "directories of photos, one for each scene"),
}
