"""Resolves each of a job's hub revisions to one commit, which every node and file then uses.

`problem` calls it for the source's `load`, and `execution` for a `config_from`.
"""

import contextlib
from collections.abc import Sequence

from tensorway.cli.jobs.agent_calls import JobCalls
from tensorway.core.errors import TensorwayError, listed
from tensorway.formats.checkpoints import hub
from tensorway.protos import jobs_pb2 as pb


class Revisions:
    """Asks the nodes that will read a path, or this machine if there are no `calls` to nodes."""

    def __init__(self, calls: JobCalls | None) -> None:
        # The job's paths on the hub, each with the same path at a commit.
        self.resolved: dict[str, str] = {}
        self.warnings: list[str] = []
        self._unresolved: set[str] = set()
        self._calls = calls

    def pinned(self, path: str, nodes: Sequence[str]) -> str:
        """Returns the path that these nodes should read. Only a path on the hub changes."""
        if path.startswith(hub.SCHEME) and path not in {*self.resolved, *self._unresolved}:
            answers = self._ask(path, nodes)
            if not answers:
                # If the path is wrong or the hub is down, reading it says so. Otherwise these are
                # agents of release 0.1.0, or a mirror that does not name its commits.
                self.warnings.append(
                    f"{listed(nodes)} could not resolve {path} to a commit, so a push during the "
                    "load could mix two commits: name the commit, as in hf://OWNER/MODEL@COMMIT"
                )
                self._unresolved.add(path)
                return path
            best = min(answers, key=lambda answer: answer.from_cache)
            if best.from_cache:
                self.warnings.append(
                    f"the hub did not answer, so {path} is the cached {best.path}, which may be old"
                )
            self.resolved[path] = best.path
        return self.resolved.get(path, path)

    def _ask(self, path: str, nodes: Sequence[str]) -> list[hub.Resolved]:
        if self._calls is None:
            with contextlib.suppress(TensorwayError):
                return [hub.resolve(path)]
            return []
        # Every node is asked, so that each notes the commit in its cache for a later job offline.
        replies = self._calls.ask_each(dict.fromkeys(nodes, pb.Request(resolve=path)))
        answered = (reply for reply in replies.values() if isinstance(reply, pb.Reply))
        return [hub.Resolved(reply.resolved, reply.from_cache) for reply in answered]
