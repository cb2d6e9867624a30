"""Reads s3://, gs:// and https:// through fsspec, by ranges, so that nothing is kept on disk.

`folders.locate` creates a `StoreFolder` for such a URL. Credentials and endpoints are those that
fsspec's libraries find in the agent's environment.
"""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.extras import import_extra
from tensorway.formats.checkpoints.data_dir import DataDir
from tensorway.formats.checkpoints.files import Stamp, Strided
from tensorway.formats.checkpoints.safetensors import Header, read_header

_REQUEST_SECONDS = 60.0
_LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "https": "aiohttp"}
# What the three kinds of store call the properties that change when an object is replaced.
_VERSION_KEYS = ("ETag", "generation", "Last-Modified")


class StoreFolder:
    has_shared_stamps = True

    def __init__(self, url: str, data_dir: DataDir, timeout: float | None) -> None:
        self._url = url
        self._data_dir = data_dir
        # A stalled request must end well before the job does, so that the error can name the file.
        self._timeout = min(_REQUEST_SECONDS, timeout / 4) if timeout else _REQUEST_SECONDS
        self._sizes: dict[str, int] = {}
        scheme = url.partition(":")[0]
        self._is_web = scheme == "https"
        fsspec = import_extra("fsspec", "stores", f"{scheme}://")
        import_extra(_LIBRARIES[scheme], "stores", f"{scheme}://")
        options = _WEB_OPTIONS if self._is_web else {}
        with self._translating_errors(url):
            self._store = fsspec.filesystem(scheme, use_listings_cache=False, **options)

    @classmethod
    def locate(
        cls, url: str, data_dir: DataDir, timeout: float | None
    ) -> tuple["StoreFolder", str | None]:
        data_dir.check_url(url)
        if url.endswith((".safetensors", ".json", "/.metadata")) and url.count("/") > 2:
            folder, name = posixpath.split(url)
            return cls(folder, data_dir, timeout), name
        return cls(url, data_dir, timeout), None

    def label(self, name: str) -> str:
        return posixpath.join(self._url, name).rstrip("/")

    def names(self, subfolder: str = "") -> list[str]:
        if self._is_web:
            raise InputError(
                f"a web server cannot list {self._url}: name the .safetensors file, the index or "
                "the .metadata file in 'load', and for 'save_model' give a 'config_from' elsewhere"
            )
        paths = self._ask(self._store.ls, subfolder, detail=False)
        return sorted({posixpath.basename(path.rstrip("/")) for path in paths})

    def stamp(self, name: str) -> Stamp:
        found = self._ask(self._store.info, name)
        if found["type"] != "file" or found["size"] is None:
            raise InputError(f"{self.label(name)} is not a file of a known size")
        self._sizes[name] = found["size"]
        return Stamp(found["size"], repr([found.get(key) for key in _VERSION_KEYS]))

    def open(self, name: str) -> "_StoreFile":
        if name not in self._sizes:
            self.stamp(name)
        return _StoreFile(self, name, self._sizes[name])

    def header(self, name: str) -> Header:
        return read_header(self.open(name), self.label(name))

    def read(self, name: str, start: int, size: int) -> bytes:
        content = self._ask(self._store.cat_file, name, start=start, end=start + size)
        if len(content) != size:
            raise TensorwayError(
                f"{self.label(name)} was cut short or replaced: the store sent {len(content):,} "
                f"bytes for a range of {size:,}"
            )
        return content

    def _ask(self, method: Any, name: str, **arguments: Any) -> Any:
        # A file's name may come from an index, so every URL is checked, and not only the job's.
        self._data_dir.check_url(url := self.label(name))
        with self._translating_errors(url):
            return method(url, timeout=self._timeout, **arguments)

    @contextmanager
    def _translating_errors(self, url: str) -> Iterator[None]:
        try:
            yield
        # The errors of the three libraries have no common base class.
        except Exception as raised:
            # Over HTTP, fsspec reports most failures as a missing file, with the real one as cause.
            error = (raised.__cause__ or raised) if self._is_web else raised
            if isinstance(error, TimeoutError):
                reason = f"the store stalled or kept failing for {self._timeout:g} s"
            elif isinstance(error, FileNotFoundError):
                reason = "there is no such file"
            else:
                reason = str(error).strip() or repr(error)
            refused = isinstance(error, FileNotFoundError | PermissionError | InputError)
            kind = InputError if refused else TensorwayError
            raise kind(f"cannot read {url}: {reason}") from None


class _StoreFile:
    def __init__(self, folder: StoreFolder, name: str, size: int) -> None:
        self.size = size
        self._folder = folder
        self._name = name

    def read(self, start: int, size: int) -> bytes:
        size = min(size, self.size - start)
        return self._folder.read(self._name, start, size) if size > 0 else b""

    def read_array(self, place: Strided, out: NDArray[Any]) -> None:
        content = self._folder.read(self._name, place.start, place.span(out.shape, out.itemsize))
        out[...] = np.ndarray(out.shape, out.dtype, content, 0, place.strides)


async def _check_web_response(response: Any) -> None:
    """Refuses a response before its body is read."""
    if 300 <= response.status < 400:
        raise InputError("the server redirects it, which could lead outside --allow-url")
    if response.status in (401, 403, 404):
        raise InputError(f"it is missing or private (HTTP {response.status})")
    if response.status == 200 and "Range" in response.request_info.headers:
        raise InputError("the server does not serve ranges of a file")
    response.raise_for_status()


_WEB_OPTIONS = {
    "allow_redirects": False,
    "headers": {"Accept-Encoding": "identity"},
    "client_kwargs": {"raise_for_status": _check_web_response, "trust_env": True},
}
