"""Times the same cases on today's code and on the release, and reports the ratios.

Each side runs in a process of its own, with its own client and daemons. The sides take turns, so a
change in the machine's speed affects both.
"""

import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.support.report import Result
from benchmarks.support.timing import Timer
from rigs import released

# Today's code may take this many times as long. The margin is for noise only.
NOISE_MARGIN = 1.05
# Two clusters of the same code differ a little in speed, so each side starts several in turn.
STARTS, ROUNDS = 3, 16
_ANSWER_SECONDS = 300
_CHECKOUT = Path(__file__).parents[2]

Cases = Callable[..., contextlib.AbstractContextManager[Mapping[str, Timer]]]


def compare_with_release(cases: Cases, *arguments: str) -> list[Result]:
    """Returns today's time over the release's for each timer that `cases(*arguments)` yields.

    Both sides import the module of `cases`. It may use only the release's documented API, and the
    libraries that the release depends on.
    """
    times = defaultdict(lambda: ([], []))
    for _ in range(STARTS):
        with both_sides(cases, *arguments) as (today, release):
            for name in today:
                turns = list(zip((today[name], release[name]), times[name], strict=True))
                for _ in range(ROUNDS):
                    turns.reverse()  # Neither side always goes first.
                    for timer, taken in turns:
                        taken.append(timer())
    return [_result(name, *sides) for name, sides in times.items()]


@contextlib.contextmanager
def both_sides(cases: Cases, *arguments: str) -> Iterator[tuple[dict[str, Timer], ...]]:
    """Yields the timers of today's code, and then those of the release."""
    with (
        _started(Path(sys.executable), _CHECKOUT / "tensorway", cases, arguments) as today,
        _started(released.python(), released.HOME, cases, arguments) as release,
    ):
        yield today, release


def _result(name: str, today: list[float], release: list[float]) -> Result:
    ratio = statistics.median(new / old for new, old in zip(today, release, strict=True))
    detail = f"best: {min(today) * 1e3:.1f} ms; the release: {min(release) * 1e3:.1f} ms"
    return Result(f"{name}, time over the release's", ratio, at_most=NOISE_MARGIN, detail=detail)


@contextlib.contextmanager
def _started(
    python: Path, home: Path, cases: Cases, arguments: tuple[str, ...]
) -> Iterator[dict[str, Timer]]:
    """Runs `cases` under `python`, which must find Tensorway inside `home`."""

    def answer() -> Any:
        is_ready = select.select([process.stdout], [], [], _ANSWER_SECONDS)[0]
        if not (is_ready and (line := process.stdout.readline())):
            raise RuntimeError(f"the cases under {python} stopped answering")
        return json.loads(line)

    def time_case(name: str) -> float:
        print(name, file=process.stdin, flush=True)
        return answer()

    script = Path(__file__).with_name("case_process.py")
    command = [python, "-P", script, cases.__module__, cases.__name__, *arguments]
    # Daemons would import Tensorway from their current folder or PYTHONPATH, if it were there.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, cwd=folder, env=env, **pipes) as process,
    ):
        try:
            package, names = answer()
            if not Path(package).resolve().is_relative_to(home.resolve()):
                raise RuntimeError(f"{python} imported {package}, which is not in {home}")
            yield {name: lambda name=name: time_case(name) for name in names}
            process.stdin.close()
            if process.wait(_ANSWER_SECONDS):
                raise RuntimeError(f"the cases under {python} failed their last check")
        finally:
            process.kill()
