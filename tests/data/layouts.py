"""Writes footage in each data set's published layout, independently of the package's writers."""

import gzip
import io
import json
import struct

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cavia_jax.io.media import write_video

FPS = 30
LEAD_IN_FRAMES = 40  # frames of a whole video before its clip


def save_image(image, file):
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, quality=95, compress_level=1)


def make_re10k_rows(footage):
    (fx, _, cx), (_, fy, cy) = footage.intrinsics[:2] / np.reshape(footage.size, (2, 1))
    return np.array([[fx, fy, cx, cy, 0, 0, *np.linalg.inv(p)[:3].flat] for p in footage.poses])


def write_re10k_file(footage, file, step=1, video="AbC-dEf_123"):
    """Writes a camera file. Returns its timestamps, which are jittered as real ones are."""
    frames = LEAD_IN_FRAMES + step * np.arange(len(footage.poses))
    times = (frames * 1e6 / FPS).astype(int) + 900 * (-1) ** frames
    rows = zip(times, make_re10k_rows(footage), strict=True)
    lines = [f"{time} " + " ".join(f"{value:.9f}" for value in row) for time, row in rows]
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join([f"https://www.youtube.com/watch?v={video}", *lines]) + "\n")
    return times


def _write_sparse_video(images, file, step=1, lead_in=0):
    """Writes `images` at every `step`th frame, with blank frames between to expose off-by-ones."""
    frames = np.zeros((lead_in + step * (len(images) - 1) + 1, *np.shape(images[0])), np.uint8)
    frames[lead_in::step] = images
    file.parent.mkdir(parents=True, exist_ok=True)
    write_video(file, frames, FPS)


def write_re10k_whole_video(footage, root):
    write_re10k_file(footage, root / "RealEstate10K/train/0a.txt", step=2)
    _write_sparse_video(
        footage.images, root / "videos/AbC-dEf_123.mp4", step=2, lead_in=LEAD_IN_FRAMES
    )


def write_re10k_cut_video(footage, root):
    write_re10k_file(footage, root / "train/0a.txt", step=2)
    _write_sparse_video(footage.images, root / "clips/AbC-dEf_123/0a.mp4", step=2)


def write_re10k_squeezed_video(footage, root):
    write_re10k_file(footage, root / "0a.txt", step=8)
    _write_sparse_video([image.resize((288, 256)) for image in footage.images], root / "0a.mp4")


def write_re10k_timed_frames(footage, root):
    times = write_re10k_file(footage, root / "train/0a.txt")
    for time, image in zip(times, footage.images, strict=True):
        save_image(image, root / f"frames/train/0a/{time}.jpg")


def write_re10k_counted_frames(footage, root):
    write_re10k_file(footage, root / "train/0a.txt")
    for index, image in enumerate(footage.images):
        save_image(image, root / f"train/0a/frame_{index + 5}.png")


def write_pixelsplat(footage, root, split="train", index=True):
    torch = pytest.importorskip("torch")
    images = []
    for image in footage.images:
        image.save(buffer := io.BytesIO(), "JPEG", quality=95)
        images.append(torch.tensor(np.frombuffer(buffer.getvalue(), np.uint8)))
    with_times = np.pad(make_re10k_rows(footage), [(0, 0), (1, 0)])
    example = {
        "url": "https://www.youtube.com/watch?v=AbC-dEf_123",
        "timestamps": torch.arange(len(images)),
        "cameras": torch.tensor(with_times, dtype=torch.float32)[:, 1:],  # an offset and a stride
        "images": images,
        "key": "0a",
    }
    (root / split).mkdir(parents=True)
    torch.save([example], root / split / "000000.torch")
    if index:
        chunk_by_key = {"0a": "000000.torch", "not downloaded": "000001.torch"}
        (root / split / "index.json").write_text(json.dumps(chunk_by_key))


def write_dl3dv(footage, root):
    """Writes intrinsics at eight times the size, unsorted frames, and one frame with no image."""
    scene, frames = root / "1K/0a1b", []
    applied = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1.0]])
    for index, (image, pose) in enumerate(zip(footage.images, footage.poses, strict=True), 1):
        save_image(image, scene / f"images_8/frame_{index:05d}.png")
        matrix = applied @ pose * [1, -1, -1, 1]
        name = f"images/frame_{index:05d}.png"
        frames.append({"file_path": name, "transform_matrix": matrix.tolist()})
    (fx, _, cx), (_, fy, cy) = footage.intrinsics[:2] * 8
    values = {"w": footage.size[0] * 8, "h": footage.size[1] * 8, "camera_model": "OPENCV"}
    values |= {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "k1": 0, "k2": 0, "p1": 0, "p2": 0}
    values["frames"] = [*frames[::-1], frames[0] | {"file_path": "images/frame_99999.png"}]
    values["applied_transform"] = applied[:3].tolist()
    (scene / "transforms.json").write_text(json.dumps(values))


def make_co3d_viewpoints(footage, isotropic):
    sides = np.array(footage.size)
    unit = (sides.min() if isotropic else sides) / 2
    for pose in footage.poses:
        to_camera = np.diag([-1, -1, 1]) @ np.linalg.inv(pose)[:3]
        yield {
            "R": to_camera[:, :3].T.tolist(),
            "T": to_camera[:, 3].tolist(),
            "focal_length": (footage.intrinsics.diagonal()[:2] / unit).tolist(),
            "principal_point": ((sides / 2 - footage.intrinsics[:2, 2]) / unit).tolist(),
        } | ({"intrinsics_format": "ndc_isotropic"} if isotropic else {})


def write_co3d_category(root, sequences):
    """Writes `sequences`, {name: (images, viewpoints)}, with file names in reverse time order."""
    entries = []
    for name, (images, viewpoints) in sequences.items():
        for index, (image, viewpoint) in enumerate(zip(images, viewpoints, strict=True)):
            path = f"apple/{name}/images/frame{999 - index:06d}.jpg"
            save_image(image, root / path)
            image_entry = {"path": path, "size": image.size[::-1]}
            entry = {"sequence_name": name, "frame_number": index}
            entries.append(entry | {"image": image_entry, "viewpoint": viewpoint})
    compressed = gzip.compress(json.dumps(entries[::-1]).encode())
    (root / "apple/frame_annotations.jgz").write_bytes(compressed)


def write_co3d(footage, root, isotropic=True):
    write_co3d_category(root, {"1_2_3": (footage.images, make_co3d_viewpoints(footage, isotropic))})


def write_co3d_image_bounds(footage, root):
    write_co3d(footage, root, isotropic=False)


def write_mvimgnet(footage, root):
    """Writes a binary COLMAP model whose ids and records are in reverse time order."""
    scene = root / "7/0a00b1"
    (scene / "sparse/0").mkdir(parents=True)
    intrinsics = footage.intrinsics[0, 0], *footage.intrinsics[:2, 2], 0
    (scene / "sparse/0/cameras.bin").write_bytes(
        struct.pack("<QiiQQ4d", 1, 1, 2, *footage.size, *intrinsics)
    )
    records = []
    for index, (image, pose) in enumerate(zip(footage.images, footage.poses, strict=True), 1):
        save_image(image, scene / f"images/{index:03d}.jpg")
        to_camera = np.linalg.inv(pose)
        x, y, z, w = Rotation.from_matrix(to_camera[:3, :3]).as_quat()
        record = struct.pack("<i7di", 999 - index, w, x, y, z, *to_camera[:3, 3], 1)
        records.append(record + b"%03d.jpg\0" % index + struct.pack("<Qddq", 1, 5, 6, -1))
    count = struct.pack("<Q", len(records))
    (scene / "sparse/0/images.bin").write_bytes(count + b"".join(records[::-1]))


def write_wildrgbd(footage, root):
    scene = root / "cup/scenes/scene_000"
    for index, image in enumerate(footage.images):
        save_image(image, scene / f"rgb/{index:05d}.png")
    metadata = {
        "w": footage.size[0],
        "h": footage.size[1],
        "K": footage.intrinsics.T.ravel().tolist(),
    }
    (scene / "metadata").write_text(json.dumps(metadata))
    np.savetxt(scene / "cam_poses.txt", [[i, *pose.flat] for i, pose in enumerate(footage.poses)])


LAYOUTS = {
    write.__name__: (write.__name__.removeprefix("write_").partition("_")[0], write)
    for write in (
        *(write_re10k_whole_video, write_re10k_cut_video, write_re10k_squeezed_video),
        *(write_re10k_timed_frames, write_re10k_counted_frames),
        *(
            write_pixelsplat,
            write_dl3dv,
            write_co3d,
            write_co3d_image_bounds,
            write_mvimgnet,
            write_wildrgbd,
        ),
    )
}
