"""Reads hf://OWNER/MODEL[@REVISION][/PATH] through huggingface_hub and its cache.

A branch can move between two downloads, so a job first calls `resolve`, and then reads only the
path that `resolve` returned, which names a commit. `folders.locate` creates a `HubFolder` for that
path. Only `open` downloads a whole file.
"""

import logging
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.extras import import_extra
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.files import DiskFile, Stamp
from tensorway.formats.checkpoints.safetensors import Header, parse_entry, read_header

log = logging.getLogger(__name__)

SCHEME = "hf://"
_LISTING_SECONDS = 30


class Resolved(NamedTuple):
    path: str  # It names a commit.
    from_cache: bool  # The hub could not be reached, so the revision may have moved on since.


def resolve(path: str) -> Resolved:
    """Replaces the path's revision with the commit that it stands for now."""
    hub, uri = _library(), _parse(path)
    # `resolve_revision` has no timeout, and does not say whether it reached the hub.
    try:
        with _translating_errors(path):
            hub.model_info(uri.id, revision=uri.revision, timeout=_LISTING_SECONDS)
        offline = False
    except TensorwayError:
        offline = True
    with _translating_errors(path):
        commit = hub.resolve_revision(uri.id, revision=uri.revision, local_files_only=offline)
    pinned = replace(uri, revision=commit.resolved).to_uri()
    # Agents of release 0.1.0 know only the form without the repository's type.
    short = pinned.replace(f"{SCHEME}models/", SCHEME, 1)
    return Resolved(short, offline and commit.resolved != uri.revision)


class HubFolder:
    has_shared_stamps = False

    def __init__(self, repository: str, revision: str | None, folder: str) -> None:
        self._hub = _library()
        self._repository = repository
        self._revision = revision
        self._folder = folder

    @classmethod
    def locate(cls, path: str, data_dir: DataDir) -> tuple["HubFolder", str | None]:
        uri = _parse(path)
        _announce_cache(data_dir.root)
        if uri.path_in_repo.endswith((".safetensors", ".json", ".metadata")):
            folder, name = posixpath.split(uri.path_in_repo)
            return cls(uri.id, uri.revision, folder), name
        return cls(uri.id, uri.revision, uri.path_in_repo), None

    def label(self, name: str) -> str:
        revision = f"@{self._revision}" if self._revision else ""
        root = f"{SCHEME}{self._repository}{revision}"
        return posixpath.join(root, self._folder, name).rstrip("/")

    def names(self, subfolder: str = "") -> list[str]:
        start = posixpath.join(self._folder, subfolder, "")
        inside = (path.removeprefix(start) for path in self._paths if path.startswith(start))
        return sorted({path.partition("/")[0] for path in inside})

    def open(self, name: str) -> DiskFile:
        with _translating_errors(self.label(name)):
            path = self._hub.hf_hub_download(
                self._repository, self._path_in_repository(name), revision=self._revision
            )
            return DiskFile(Path(path).open("rb"), self.label(name))

    def stamp(self, name: str) -> Stamp:
        """A commit's files never change, so the hub is not asked."""
        return Stamp(None, "")

    def header(self, name: str) -> Header:
        where, label = (self._repository, self._path_in_repository(name)), self.label(name)
        with _translating_errors(label):
            cached = self._hub.try_to_load_from_cache(*where, revision=self._revision)
            if isinstance(cached, str):
                return read_header(DiskFile(Path(cached).open("rb"), label), label)
            remote = self._hub.parse_safetensors_file_metadata(*where, revision=self._revision)
            entries = {key: parse_entry(key, asdict(x), 0) for key, x in remote.tensors.items()}
            return Header(entries, dict(remote.metadata))

    def _path_in_repository(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    @cached_property
    def _paths(self) -> list[str]:
        """Lists the repository's files, or those in the cache if the hub does not answer."""
        where = {"repo_id": self._repository, "revision": self._revision}
        try:
            with _translating_errors(self.label("")):
                info = self._hub.model_info(**where, timeout=_LISTING_SECONDS)
            return [file.rfilename for file in info.siblings or ()]
        except TensorwayError as error:
            try:
                # With no pattern allowed, it accepts a snapshot that holds only some of the files.
                root = self._hub.snapshot_download(
                    **where, local_files_only=True, allow_patterns=[]
                )
            except FileNotFoundError:
                raise error from None
            return [str(file.relative_to(root)) for file in Path(root).rglob("*")]


@cache
def _announce_cache(data_dir: Path | None) -> None:
    """Tells the agent's operator, once for each job, about writes outside --data-dir."""
    folder = Path(_library().constants.HF_HUB_CACHE).resolve()
    if data_dir is not None and not folder.is_relative_to(data_dir):
        log.warning(
            "a job reads from the hub as this agent's user, and downloads into %s, outside "
            "--data-dir: set HF_HOME to move that cache, or HF_HUB_OFFLINE=1 to stop downloads",
            folder,
        )


def _library() -> Any:
    hub = import_extra("huggingface_hub", "hf", SCHEME)
    if not hasattr(hub, "resolve_revision"):
        raise InputError(
            f"{SCHEME} needs a later huggingface_hub than {hub.__version__}: "
            "pip install 'tensorway[hf]'"
        )
    return hub


def _parse(path: str) -> Any:
    advice = f"{path!r} is not a model: write {SCHEME}OWNER/MODEL[@REVISION][/PATH]"
    try:
        uri = _library().parse_hf_uri(path)
    except ValueError:
        raise InputError(advice) from None
    if uri.type != "model" or ".." in f"{uri.revision}/{uri.path_in_repo}".split("/"):
        raise InputError(advice)
    return uri


@contextmanager
def _translating_errors(label: str) -> Iterator[None]:
    try:
        yield
    except TensorwayError:
        raise
    # The errors of huggingface_hub and of its HTTP client have no common base class.
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise InputError(
                f"{label} is not on the hub, or needs HF_TOKEN (HTTP {status})"
            ) from None
        kind = InputError if isinstance(error, ValueError) else TensorwayError
        raise kind(f"cannot fetch {label}: {str(error).strip() or repr(error)}") from None
