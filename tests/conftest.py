"""Settings that must precede JAX's start, and fixtures that many tests share."""

import contextlib
import os
import resource
from pathlib import Path
from unittest import mock

import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

from cavia_jax.io import outputs, storage

ROOT = Path(__file__).parent.parent

# In the environment, so that subprocesses get them too.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".cache" / "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# Tiny models spend their time compiling, and this compiles five times faster.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# No test may write under a developer's root, or take this machine for a host of a pod.
for name in ("CAVIA_ROOT", "TPU_WORKER_HOSTNAMES", "TPU_PROCESS_ADDRESSES"):
    os.environ.pop(name, None)
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session")
def samples():
    """Real clips, cameras and photos, which may not be redistributed with the code."""
    directory = ROOT.parent / "shared" / "samples"
    if not directory.is_dir():
        pytest.skip("the real samples are not at ../shared/samples")
    return directory


@pytest.fixture(scope="session")
def pretrained_model(tmp_path_factory):
    """The trainer's tiny UNet with random weights, as a model folder."""
    from tests.training import tiny

    return tiny.write_random_model(
        tmp_path_factory.mktemp("start") / "model", tiny.make_config().model(None)
    )


@pytest.fixture(scope="session", autouse=True)
def _skip_slow_checks():
    """Removes the retry delays, and the gradient check, which has tests of its own."""
    with (
        mock.patch("cavia_jax.training.gradients.check_sharded_gradients"),
        mock.patch.object(
            storage, "RETRY_DELAYS_SECONDS", (0,) * len(storage.RETRY_DELAYS_SECONDS)
        ),
    ):
        yield


@pytest.fixture
def limit_file_size():
    """A context manager under which a write past a byte count fails, as on a full disk."""

    @contextlib.contextmanager
    def limit(byte_count):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return limit


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    """In every test, gs:// is a file system in memory, so that none can reach the real one."""

    class Bucket(MemoryFileSystem):
        cachable, store, pseudo_dirs = False, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("gs://"))

    real = backend.fsspec_backend.fs
    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(outputs, "require_extra", lambda *_: None)
    monkeypatch.setattr(
        backend.fsspec_backend, "fs", lambda p: Bucket() if outputs.is_bucket_path(p) else real(p)
    )
    return outputs.resolve_path("gs://bucket")
