"""The base class of RayCluster and TorchrunCluster, with their options and command lines."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Self

from tensorway.core.arguments import system_text
from tensorway.core.deadlines import DEFAULT_DEADLINE, Deadlines
from tensorway.core.errors import InputError
from tensorway.core.system.address import Address
from tensorway.launch.scratch import StrPath


class JobCluster(ABC):
    coordinator: str
    _DEFAULT_TIMEOUT: ClassVar[float]

    def __init__(
        self,
        cluster_file: StrPath | None = None,
        *,
        coordinator: str | None = None,
        node_prefix: str | None = None,
        deadline: float = DEFAULT_DEADLINE,
        log_dir: StrPath | None = None,
        coordinator_args: Sequence[str] = (),
        agent_args: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        self._joins = coordinator is not None
        if self._joins:
            self.coordinator = str(Address.parse(system_text(coordinator, "coordinator")))
            _refuse_settings(
                cluster_file=cluster_file is not None,
                deadline=deadline != DEFAULT_DEADLINE,
                coordinator_args=bool(coordinator_args),
            )
        if node_prefix is None:
            # The coordinator's other jobs would give their nodes the same names.
            node_prefix = f"job-{secrets.token_hex(3)}-" if self._joins else ""
        self._node_prefix = system_text(node_prefix, "node_prefix")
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


def _refuse_settings(**given: bool) -> None:
    for name, is_given in given.items():
        if is_given:
            raise InputError(
                f"{name} is for a coordinator that this job starts: with coordinator=, "
                "set it where that coordinator is started"
            )
