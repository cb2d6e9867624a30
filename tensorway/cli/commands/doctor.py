"""`tensorway doctor` checks this machine's GPUs, or a cluster's, and says what to change."""

import argparse
import json
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from tensorway.cli import options
from tensorway.cli.checks.cluster import check_cluster
from tensorway.cli.checks.copies import check_copies
from tensorway.cli.checks.libraries import CheckState, Finding, check_machine, explain_no_gpu
from tensorway.core.cluster.registers import DEFAULT_GPU_REGISTERS, RegisterSet
from tensorway.core.errors import InputError, TensorwayError, listed
from tensorway.formats.config.cluster import load_cluster
from tensorway.nodeagent.hardware.gpus import DiscoveredGpu, GpuDiscovery, discover_gpus
from tensorway.telemetry.text import printable

_STYLES = {
    CheckState.OK: "green",
    CheckState.ABSENT: "dim",
    CheckState.WARNING: "yellow",
    CheckState.FAILED: "red",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="FILE", help="check this cluster file's registers")
    parser.add_argument("--name", metavar="NODE", help="this machine's node in that file")
    parser.add_argument("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.add_argument(
        "--coordinator",
        type=options.address,
        metavar="HOST:PORT",
        help="check that this cluster's agents suit each other, instead of checking this machine",
    )
    options.add_json(parser)
    options.add_access(parser)


def run(args: argparse.Namespace) -> int:
    gpus, findings = _of_cluster(args) if args.coordinator else _of_machine(args)
    console = Console(stderr=args.json, highlight=False, soft_wrap=True)
    checks = args.report["checks"] = []
    args.report["gpus"] = gpus
    for finding in findings:
        checks.append(finding._asdict())
        _show(console, finding)
    if failed := [check["name"] for check in checks if check["state"] is CheckState.FAILED]:
        raise TensorwayError(f"these checks failed: {listed(failed)}")
    if args.json:
        print(json.dumps(args.report | {"state": "done", "error": None}))
    return 0


def _of_cluster(args: argparse.Namespace) -> tuple[int, Iterator[Finding]]:
    if args.cluster is not None or args.name is not None:
        raise InputError("--cluster and --name check this machine, so leave out --coordinator")
    with options.connect(args) as control:
        topology = control.topology()
    gpus = sum(device.is_gpu for node in topology.nodes for device in node.devices)
    return gpus, check_cluster(topology, args.require_gpu)


def _of_machine(args: argparse.Namespace) -> tuple[int, Iterator[Finding]]:
    discovery = discover_gpus()
    registers = _declared_registers(args, discovery.gpus)
    return len(discovery.gpus), _run_checks(discovery, registers, args.require_gpu)


def _declared_registers(
    args: argparse.Namespace, gpus: list[DiscoveredGpu]
) -> dict[str, RegisterSet]:
    """Maps the name of each GPU that an agent would serve to its registers."""
    if (args.cluster is None) != (args.name is None):
        raise InputError("--cluster and --name go together")
    if args.cluster is None:
        return {gpu.name: DEFAULT_GPU_REGISTERS for gpu in gpus}
    cluster = load_cluster(args.cluster)
    if devices := cluster.topology.node(args.name).devices:
        return {device.name: device.registers for device in devices if device.is_gpu}
    return {gpu.name: cluster.registers_of(args.name, gpu.name) for gpu in gpus}


def _run_checks(
    discovery: GpuDiscovery, registers: dict[str, RegisterSet], is_required: bool
) -> Iterator[Finding]:
    gpus, obstacles = discovery
    if not gpus:
        yield explain_no_gpu(
            CheckState.FAILED if is_required or registers else CheckState.ABSENT, obstacles
        )
        if not is_required:
            yield from check_copies([])
        return
    if obstacles:
        yield Finding("GPUs", CheckState.WARNING, f"some are left out: {'; '.join(obstacles)}")
    all_passed = True
    for finding in check_machine(gpus, registers):
        all_passed &= finding.state is not CheckState.FAILED
        yield finding
    if all_passed:
        yield from check_copies(list(registers))
    else:
        yield Finding("copies", CheckState.ABSENT, "not tried, because of what failed above")


def _show(console: Console, finding: Finding) -> None:
    state = (f"{finding.state:<8}", _STYLES[finding.state])
    console.print(Text.assemble(state, f"{finding.name:<22}", printable(finding.detail)))
    if finding.advice:
        console.print(Text(" " * 30 + finding.advice, "bold"))
