"""Check and time the Triton back end on this card, and write one page about it.

Each stage is a process with a time limit, and the page is written again after every line.
"""

import argparse
import importlib
import importlib.metadata
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from types import MappingProxyType

import triton

from baton_config.version import VERSION
from baton_kernels.backend import BackendError
from benchmarks.gpu.setting import Setting

# Each stage's module, and the seconds after which it is stopped. A slow machine may not get to the last ones.
STAGES = MappingProxyType({
    "rates": ("kernels", 60), "dense": ("model", 180), "int4": ("model", 180), "experts": ("model", 180),
    "hybrid": ("model", 180), "http": ("serving", 240), "products": ("kernels", 120),
    "attention": ("kernels", 120), "layers": ("kernels", 120), "sampling": ("kernels", 60),
    "chunks": ("model", 120), "copies": ("model", 120), "failover": ("serving", 240), "step": ("model", 120),
    "embedder": ("encoders", 120), "tower": ("encoders", 120), "adapters": ("model", 180),
    "int8_kv": ("model", 180),
})  # fmt: skip
_TOTAL_SECONDS = 570  # on a card, unless stages are named
_TABLE_HEAD = "| Seeded model | Workload | Tokens a second |", "|---|---|---|"
_ROOT = Path(__file__).parents[2]


def _command(stage: str, setting: Setting) -> list[str]:
    own = [sys.executable, "-u", "-m", "benchmarks.gpu", stage, "--inside", str(setting.scratch)]
    sanitizer = stage == "step" and setting.is_card and shutil.which("compute-sanitizer")
    return [sanitizer, "--error-exitcode=1", "--print-limit=3", *own] if sanitizer else own


def _lines(stage: str, setting: Setting, log: Path, deadline: float) -> Generator[str, None, None]:
    """Run a stage, and yield what it prints. However this ends, none of the stage's processes is left."""

    def stop() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    out_of_time = f"Unfinished, since the report's time is up. Run: make gpu-report ARGS={stage}"
    if (seconds_left := deadline - time.monotonic()) <= 0:
        yield out_of_time
        return
    timer = threading.Timer(min(STAGES[stage][1], seconds_left), stop)
    with log.open("w") as errors:
        process = subprocess.Popen(
            _command(stage, setting),
            cwd=_ROOT,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            process_group=0,
        )
    try:
        timer.start()
        yield from map(str.rstrip, process.stdout or ())
        was_stopped = (status := process.wait()) == -signal.SIGKILL
        if was_stopped and time.monotonic() >= deadline:
            yield out_of_time
        elif status:
            yield "FAILED: it was stopped" if was_stopped else f"FAILED with status {status}"
            yield from log.read_text(errors="replace").splitlines()[-6:]
    finally:
        timer.cancel()
        stop()
        process.wait()


def report(stages: list[str], out: Path, setting: Setting, seconds: float) -> bool:
    """Run stages for at most so many seconds in all, and return whether none has failed."""
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "triton"))
    title = [f"# Baton {VERSION} on {setting.device.name}", "", versions, ""]
    table, sections, deadline = [*_TABLE_HEAD], list[str](), time.monotonic() + seconds
    out.mkdir(parents=True, exist_ok=True)
    for stage in stages:
        sections += ["", f"## {stage}", ""]
        began = time.monotonic()
        with closing(_lines(stage, setting, out / f"{stage}.log", deadline)) as lines:
            for line in lines:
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
    # Exiting by an exception stops the stage and removes its files.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory() as scratch:
        try:
            setting = Setting(Path(scratch))
        except BackendError as error:
            sys.exit(str(error))
        # All stages share their compiled kernels, whatever cache folder their workers have.
        os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
        seconds = _TOTAL_SECONDS if setting.is_card and not arguments.stages else math.inf
        sys.exit(not report(arguments.stages or list(STAGES), arguments.out, setting, seconds))


if __name__ == "__main__":
    main()
