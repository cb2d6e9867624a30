"""Starts a `CheckedRank` as a process, and calls it."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import tensorway as tw

_ANSWER_SECONDS = 120.0


class RemoteRank:
    """Takes the arguments of `CheckedRank`. The process ends when this one does, if not before."""

    def __init__(self, **role: Any) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "rigs.chaos.checked_rank", json.dumps(role, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            text=True,
        )
        self.pid = self._process.pid
        self._numbers = itertools.count()
        self._answers: dict[int, Future[Any]] = {}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self, command: str, *arguments: Any) -> Future[Any]:
        number = next(self._numbers)
        answer = self._answers[number] = Future()
        print(json.dumps([number, command, arguments]), file=self._process.stdin, flush=True)
        return answer

    def call(self, command: str, *arguments: Any) -> Any:
        return self.start(command, *arguments).result(_ANSWER_SECONDS)

    def kill(self) -> None:
        self._process.kill()
        self._reader.join()
        with contextlib.suppress(BrokenPipeError), self._process:
            pass

    def _read(self) -> None:
        for line in self._process.stdout or ():
            number, result, kind, message = json.loads(line)
            if kind is None:
                self._answers.pop(number).set_result(result)
            elif kind in tw.__all__:
                self._answers.pop(number).set_exception(getattr(tw, kind)(message))
            else:
                self._answers.pop(number).set_exception(RuntimeError(f"{kind}: {message}"))
        while self._answers:
            self._answers.popitem()[1].set_exception(tw.TensorwayError("the client was killed"))
