"""Opens the paths that a job names, and refuses any that leads outside the agent's --data-dir.

All code that loads or saves for a job must open its paths here. It also checks a job's URLs
against the agent's --allow-url.
"""

import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from tensorway.core.errors import InputError

_SCHEMES = ("s3://", "gs://", "https://")


def is_url(path: str) -> bool:
    """Whether the path is in an object store or on a web server."""
    return path.startswith(_SCHEMES)


def plain_url(url: str) -> str:
    """Returns the URL with no final slash. It refuses any URL that could slip out of a prefix."""
    scheme, _, rest = url.partition("://")
    parts = unquote(rest).removesuffix("/").split("/")
    odd = {"", ".", ".."} & set(parts) or "@" in parts[0] or re.search(r"[?#;\\]", "".join(parts))
    if not is_url(url) or odd or not unquote(url).isprintable():
        raise InputError(
            f"{url!r} is not a plain URL: write s3://BUCKET/PATH, gs://BUCKET/PATH or "
            "https://HOST/PATH, with no user, query or '..'"
        )
    return f"{scheme}://{rest.removesuffix('/')}"


@dataclass(frozen=True)
class DataDir:
    """The folder that a job's paths are relative to and must stay inside.

    `root` must have its symbolic links resolved. If it is None, any path or URL is allowed, as it
    is for commands that work on the user's own files. Otherwise a URL must lie under one of
    `url_prefixes`, which are results of `plain_url`.
    """

    root: Path | None = None
    url_prefixes: tuple[str, ...] = ()

    def check_url(self, url: str) -> None:
        prefixes = tuple(f"{prefix}/" for prefix in self.url_prefixes)
        if not f"{plain_url(url)}/".startswith(prefixes) and self.root is not None:
            raise InputError(f"{url} is not under any --allow-url of the agent")

    def resolve(self, path: str) -> Path:
        if "\0" in path or re.match(r"[A-Za-z][A-Za-z0-9+]+://", path):
            raise InputError(f"{path!r} is not a path on the node's disk")
        if self.root is not None and path.partition("/")[0] == "~":
            raise InputError(f"{path} is not relative to the agent's --data-dir, {self.root}")
        start = os.path.expanduser(path) if self.root is None else self.root / path
        try:
            return self._check_inside(Path(os.path.realpath(start)), path)
        except UnicodeError:
            raise InputError(f"{path!r} cannot be spelled in the node's locale") from None

    def open_file(self, path: str) -> BinaryIO:
        # Without O_NONBLOCK, opening a named pipe would hang.
        fd = self._open(path, os.O_RDONLY | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise InputError(f"{path} is not a regular file")
        return os.fdopen(fd, "rb")

    def open_folder(self, path: str) -> int:
        return self._open(path, os.O_RDONLY | os.O_DIRECTORY)

    def names_in(self, path: str) -> list[str]:
        fd = self.open_folder(path)
        try:
            return sorted(os.listdir(fd))
        finally:
            os.close(fd)

    def _open(self, path: str, flags: int) -> int:
        try:
            fd = os.open(self.resolve(path), flags)
        except OSError as error:
            inside = f" (in --data-dir {self.root})" if self.root else ""
            raise InputError(f"cannot open {path}{inside}: {error.strerror}") from None
        try:
            # Someone may have put a symbolic link in the path since `resolve` checked it, so check
            # which file was really opened.
            self._check_inside(Path(os.readlink(f"/proc/self/fd/{fd}")), path)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _check_inside(self, real: Path, path: str) -> Path:
        if self.root is not None and not real.is_relative_to(self.root):
            raise InputError(f"{path} leads outside the agent's --data-dir, {self.root}")
        return real
