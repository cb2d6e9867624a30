"""The base class of RayCluster and TorchrunCluster, with their options and command lines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

from tensorway.core.deadlines import DEFAULT_DEADLINE, Deadlines
from tensorway.launch.scratch import StrPath


class JobCluster(ABC):
    coordinator: str
    _DEFAULT_TIMEOUT: ClassVar[float]

    def __init__(
        self,
        cluster_file: StrPath | None = None,
        *,
        deadline: float = DEFAULT_DEADLINE,
        log_dir: StrPath | None = None,
        coordinator_args: Sequence[str] = (),
        agent_args: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        self._coordinator_args = [f"--deadline={Deadlines(deadline).total}", *coordinator_args]
        if cluster_file is not None:
            self._coordinator_args.append(f"--cluster={Path(cluster_file).absolute()}")
        self._agent_args = agent_args
        self._logs = None if log_dir is None else Path(log_dir).absolute()
        self._timeout = self._DEFAULT_TIMEOUT if timeout is None else timeout
        self._open()

    def __enter__(self) -> Self:
        return self

    @abstractmethod
    def _open(self) -> None:
        """Starts the daemons and waits until they are ready. If it raises, none is left running."""

    def _coordinator_command(self, listen: str) -> list[str]:
        return ["coordinator", f"--listen={listen}", *self._coordinator_args]

    def _agent_command(self, coordinator: str, node: str, *more: str) -> list[str]:
        return ["agent", f"--coordinator={coordinator}", f"--name={node}", *more, *self._agent_args]
