"""Check and time the Triton back end on this card, and write one page about it.

Each stage is a process with a time limit, and the page is written again after every line.
"""

import argparse
import importlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

import triton

from baton_config.version import VERSION
from baton_kernels.backend import BackendError
from benchmarks.gpu.setting import Setting

# Each stage's module, and the seconds after which it is stopped.
STAGES = MappingProxyType({
    "rates": ("kernels", 60), "dense": ("model", 180), "int4": ("model", 180), "experts": ("model", 180),
    "hybrid": ("model", 180), "int8_kv": ("model", 180), "adapters": ("model", 180),
    "embedder": ("encoders", 120), "tower": ("encoders", 120), "http": ("serving", 240),
    "products": ("kernels", 120), "attention": ("kernels", 120), "layers": ("kernels", 120),
    "sampling": ("kernels", 60), "chunks": ("model", 120), "copies": ("model", 120),
    "failover": ("serving", 240), "step": ("model", 120),
})  # fmt: skip
_TABLE_HEAD = "| Seeded model | Workload | Tokens a second |", "|---|---|---|"
_ROOT = Path(__file__).parents[2]


def _command(stage: str, setting: Setting) -> list[str]:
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
    title = [f"# Baton {VERSION} on {setting.device.name}", "", versions, ""]
    table, sections = [*_TABLE_HEAD], list[str]()
    out.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        sections += ["", f"## {stage}", ""]
        began = time.monotonic()
        for line in _lines(stage, setting, out / f"{stage}.log"):
            table += [line] * line.startswith("|")
            sections.append(f"    {line}")
            print(f"{stage}: {line}", flush=True)
            (out / "report.md").write_text("\n".join([*title, *table, *sections, ""]))
        print(f"{stage}: it took {time.monotonic() - began:.0f} s", flush=True)
    print("", *table, "", f"The page is {out / 'report.md'}", sep="\n")
    return not any("FAILED" in line for line in sections)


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
        # All stages share their compiled kernels, whatever cache folder their workers have.
        os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
        sys.exit(not _report(arguments.stages or list(STAGES), arguments.out, setting))


if __name__ == "__main__":
    main()
