"""Inputs that succeed, fail or hang on request, in a module that a worker can import."""

import os
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cavia_jax.data.builder import BuildSettings, make_local_runner
from cavia_jax.data.builder.filtering import FilterResult
from tests.data.footage import make_indexed_clip


@dataclass(frozen=True)
class ScriptedInput:
    source: str  # its steps, between dashes
    directory: Path

    @property
    def group(self):
        return self.source

    @property
    def file(self):
        return self.directory / self.source

    def list_files(self):
        return [self.file]

    def run_filters(self, is_requested):
        for index, step in enumerate(self.source.split("-")):
            if not is_requested(index):
                yield None
                continue
            with (self.directory / "examined").open("a") as log:
                print(f"{self.source}:{index}", file=log)
            if step == "keep":
                yield FilterResult(
                    make_indexed_clip(3, "monocular"), [], {"points": 9}, {"text": "why"}
                )
            elif step == "drop":
                yield FilterResult(None, ["text"], {"text_area": 0.1}, {})
            elif step == "raise":
                raise ValueError("bad bytes")
            elif step == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            elif step == "hang" and not (self.directory / "mended").exists():
                program = subprocess.Popen(["sleep", "600"])
                (self.directory / "pid.tmp").write_text(str(program.pid))
                (self.directory / "pid.tmp").rename(self.directory / "pid")
                program.wait()


def make_scripted_dataset(directory, sources, runner=None, timeout=600, test_fraction=0, **options):
    from cavia_jax.curation.dataset import make_dataset

    inputs = [ScriptedInput(source, Path(directory)) for source in sources]
    for item in inputs:
        if not item.file.exists():
            item.file.write_text(item.source)
    settings = BuildSettings((16, 16), test_fraction=test_fraction)
    runner = runner or make_local_runner()
    return make_dataset(
        inputs, Path(directory, "set"), settings, "curate", runner, timeout, **options
    )
