"""Reads hf://OWNER/MODEL[@REVISION][/PATH] through huggingface_hub and its cache.

`folders.locate` creates a `HubFolder` for such a path. Only `open` downloads a whole file.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.extras import import_extra
from tensorway.formats.checkpoints.safetensors import Header, parse_entry, read_header

SCHEME = "hf://"
_LOCATION = re.compile(r"([\w.-]+(?:/[\w.-]+)?)(?:@([\w.-]+))?(?:/(.*))?", re.ASCII)


class HubFolder:
    def __init__(self, repository: str, revision: str | None, folder: str) -> None:
        self._hub = import_extra("huggingface_hub", "hf", SCHEME)
        self._repository = repository
        self._revision = revision
        self._folder = folder

    @classmethod
    def locate(cls, path: str) -> tuple["HubFolder", str | None]:
        match = _LOCATION.fullmatch(path.removeprefix(SCHEME))
        if not match or ".." in path.split("/"):
            raise InputError(f"{path!r} is not a model: write {SCHEME}OWNER/MODEL[@REVISION]")
        inside = (match[3] or "").strip("/")
        if inside.endswith((".safetensors", ".json")):
            folder, name = posixpath.split(inside)
            return cls(match[1], match[2], folder), name
        return cls(match[1], match[2], inside), None

    def label(self, name: str) -> str:
        return posixpath.join(f"{SCHEME}{self._repository}", self._folder, name)

    def names(self) -> list[str]:
        try:
            with self._translating_errors(""):
                info = self._hub.model_info(self._repository, revision=self._revision, timeout=30)
            paths = [file.rfilename for file in info.siblings or ()]
        except TensorwayError:
            if not (paths := self._cached_paths()):
                raise
        split = map(posixpath.split, paths)
        return sorted(name for folder, name in split if folder == self._folder)

    def open(self, name: str) -> BinaryIO:
        with self._translating_errors(name):
            path = self._hub.hf_hub_download(
                self._repository, self._path_in_repository(name), revision=self._revision
            )
            return open(path, "rb")

    def header(self, name: str) -> Header:
        where = (self._repository, self._path_in_repository(name))
        with self._translating_errors(name):
            cached = self._hub.try_to_load_from_cache(*where, revision=self._revision)
            if isinstance(cached, str):
                with open(cached, "rb") as file:
                    return read_header(file, self.label(name))
            remote = self._hub.parse_safetensors_file_metadata(*where, revision=self._revision)
            entries = {key: parse_entry(key, asdict(x), 0) for key, x in remote.tensors.items()}
            return Header(entries, dict(remote.metadata))

    def _path_in_repository(self, name: str) -> str:
        return posixpath.join(self._folder, name)

    def _cached_paths(self) -> list[str]:
        """Lists the files of an earlier download, for use when the hub cannot be reached."""
        for name in ("model.safetensors", "model.safetensors.index.json", "config.json"):
            with self._translating_errors(name):
                cached = self._hub.try_to_load_from_cache(
                    self._repository, self._path_in_repository(name), revision=self._revision
                )
            if isinstance(cached, str):
                return [
                    self._path_in_repository(file.name) for file in Path(cached).parent.iterdir()
                ]
        return []

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except TensorwayError:
            raise
        # The errors of huggingface_hub and of its HTTP client have no common base class.
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            label = self.label(name).rstrip("/")
            if status in (401, 403, 404):
                raise InputError(
                    f"{label} is not on the hub, or needs HF_TOKEN (HTTP {status})"
                ) from None
            kind = InputError if isinstance(error, ValueError) else TensorwayError
            raise kind(f"cannot fetch {label}: {str(error).strip() or repr(error)}") from None
