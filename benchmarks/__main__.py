"""Measure Baton in alternating rounds. Linux only. Every server gets this process's cores: see `taskset`."""

import argparse
import platform
import re
import signal
import sys
from pathlib import Path

from baton.download import models
from baton.flags import argument_type
from baton_config.settings import StartupError, whole_number
from baton_engine.settings import EngineSettings
from benchmarks.client import BenchmarkError
from benchmarks.limit import ModelCost, usable_cores
from benchmarks.measures import MEASURES, plan
from benchmarks.report import report
from benchmarks.results import BenchmarkResults
from benchmarks.rounds import Rounds
from benchmarks.servers import read_peers
from benchmarks.workloads import WORKLOADS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "measures",
        nargs="*",
        metavar="MEASURE",
        help=f"any of {', '.join(MEASURES)} (default: those that need no particular model)",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    add(
        "--draft",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="its draft model (default: %(default)s)",
    )
    add("--peers", type=Path, metavar="FILE", help="other servers; see benchmarks/peers.example.toml")
    add("--servers", nargs="+", metavar="NAME", help="run only these, such as Baton or a peer's name")
    add("--workloads", nargs="+", metavar="NAME", help="run only these, such as single or agent")
    add(
        "--requests",
        type=argument_type(whole_number(1)),
        metavar="N",
        help="send at most N requests in a workload, but one for each of its streams at least",
    )
    add("--rounds", type=argument_type(whole_number(1)), default=3, help="(default: %(default)s)")
    add("--smoke", action="store_true", help="shrink every workload, to check the set-up")
    add(
        "--out",
        type=Path,
        default=Path("build/benchmarks"),
        help="for results and logs (default: %(default)s)",
    )
    return parser


def _machine() -> str:
    name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{usable_cores()} cores of {name[1] if name else platform.machine()}"


def _chosen(wanted: list[str] | None, planned: set[str]) -> set[str]:
    if unknown := set(wanted or ()) - planned:
        raise BenchmarkError(f"These measures run no {min(unknown)!r}. Choose from {sorted(planned)}.")
    return set(wanted or planned)


def _run(arguments: argparse.Namespace) -> None:
    measures = arguments.measures or [name for name, measure in MEASURES.items() if not measure.on_request]
    if unknown := set(measures) - MEASURES.keys():
        raise BenchmarkError(f"There is no measure {min(unknown)!r}. Choose from {', '.join(MEASURES)}.")
    peers = read_peers(arguments.peers) if arguments.peers else []
    planned = plan(measures, peers)
    servers = _chosen(arguments.servers, {recipe.name for recipe, _ in planned})
    names = _chosen(arguments.workloads, {name for _, name in planned})
    runs = [(recipe, name) for recipe, name in planned if recipe.name in servers and name in names]
    if not runs:
        raise BenchmarkError("None of these --servers runs any of these --workloads.")

    folder = models.fetch_weights(arguments.model, EngineSettings())
    workloads = {
        name: WORKLOADS[name].shrunk() if arguments.smoke else WORKLOADS[name] for _, name in planned
    }
    if arguments.requests:
        workloads = {name: workload.capped(arguments.requests) for name, workload in workloads.items()}
    machine = _machine() + (", with shrunken workloads" if arguments.smoke else "")
    results = BenchmarkResults(
        arguments.model,
        machine,
        ModelCost.read(folder),
        {peer.name: peer.category for peer in peers},
        workloads,
    )
    arguments.out.mkdir(parents=True, exist_ok=True)
    Rounds(results, folder, arguments.out, arguments.draft).run(runs, arguments.rounds)

    text = report(results, measures)
    (arguments.out / "report.md").write_text(text)
    print(text)
    if compared := [name for name in measures if MEASURES[name].with_peers and results.servers(name)]:
        from benchmarks.plot import plot  # only now: its pages would count as shared in a server's PSS

        plot(results, compared, arguments.out / "plot.png")
    print(f"Saved in {arguments.out}", file=sys.stderr)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # paused servers would otherwise stay for ever
        signal.signal(number, signal.default_int_handler)
    try:
        _run(_parser().parse_args())
    except (BenchmarkError, StartupError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
