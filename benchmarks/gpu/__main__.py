"""Check and time the Triton back end on this card, and write one page about it.

Each stage is a process with a time limit, and the page is written again after every line.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

from baton_kernels.backend import BackendError
from baton_wire.version import VERSION
from benchmarks.gpu.setting import Setting

# Each stage's module, and the seconds after which it is stopped.
STAGES = MappingProxyType({
    "rates": ("kernels", 60), "tiles": ("kernels", 150), "attention": ("kernels", 120),
    "model": ("model", 300), "chunks": ("model", 120), "copies": ("model", 120), "sampling": ("kernels", 60),
    "serve": ("serving", 300), "step": ("model", 120), "tests": ("", 900),
})  # fmt: skip
_ROOT = Path(__file__).parents[2]


def _command(stage: str, setting: Setting) -> list[str]:
    if stage == "tests":
        workers = ["-n", str(min(12, os.cpu_count() or 1))] if importlib.util.find_spec("xdist") else []
        scope = ["-m", "", *workers] if setting.is_card else ["-k", "wait_for_a_card"]
        quiet = ["-qq", "--tb=line", "-rfE", "--disable-warnings", "-o", "console_output_style=count"]
        return [sys.executable, "-m", "pytest", "--confcutdir", "tests/gpu", "tests/gpu", *quiet, *scope]
    own = [sys.executable, "-u", "-m", "benchmarks.gpu", stage, "--inside", str(setting.scratch)]
    sanitizer = stage == "step" and setting.is_card and shutil.which("compute-sanitizer")
    return [sanitizer, "--error-exitcode=1", "--print-limit=3", *own] if sanitizer else own


def _lines(stage: str, setting: Setting, log: Path) -> Iterator[str]:
    def stop() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    with log.open("w") as errors:
        process = subprocess.Popen(
            _command(stage, setting),
            cwd=_ROOT,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            process_group=0,
        )
    (timer := threading.Timer(STAGES[stage][1], stop)).start()
    try:
        yield from map(str.rstrip, process.stdout or ())
        if status := process.wait():
            yield "FAILED: it was stopped" if status == -signal.SIGKILL else f"FAILED with status {status}"
            yield from log.read_text(errors="replace").splitlines()[-6:]
    finally:
        timer.cancel()
        stop()


def _report(stages: list[str], out: Path, setting: Setting) -> bool:
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton"))
    page = [f"# Baton {VERSION} on {setting.device.name}", "", versions]
    out.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        page += ["", f"## {stage}", ""]
        for line in _lines(stage, setting, out / f"{stage}.log"):
            page.append(f"    {line}")
            print(f"{stage}: {line}", flush=True)
            (out / "report.md").write_text("\n".join(page) + "\n")
    print(f"The page is {out / 'report.md'}")
    return not any("FAILED" in line for line in page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-report"), help="(default: %(default)s)")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - STAGES.keys():
        parser.error(f"there is no stage {min(unknown)!r}")
    if arguments.inside:
        (stage,) = arguments.stages
        module = importlib.import_module(f"benchmarks.gpu.{STAGES[stage][0]}")
        for line in getattr(module, stage)(Setting(arguments.inside)):
            print(line)
        return
    with tempfile.TemporaryDirectory() as scratch:
        try:
            setting = Setting(Path(scratch))
        except BackendError as error:
            sys.exit(str(error))
        setting.model()
        sys.exit(not _report(arguments.stages or list(STAGES), arguments.out, setting))


if __name__ == "__main__":
    main()
