"""Downloads one file. It gets its final name only when complete and verified, and an interrupted transfer resumes."""

import dataclasses
import os
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

import pooch
import requests

from simgrl_jax.data.staging import stage_path
from simgrl_jax.errors import Stop

CHUNK_BYTES = 2**16


def download_file(
    url: str,
    path: Path,
    is_valid: Callable[[Path], bool],
    expected_bytes: int | None = None,
    on_progress: Callable[[int], None] = lambda byte_count: None,
) -> None:
    """Downloads `url` to `path`, which no other process may be writing. Raises `Stop` on failure.

    Args:
        is_valid: Whether a file has the expected checksum.
        expected_bytes: The file's size, if known.
        on_progress: Called with the number of bytes received so far.
    """
    if path.is_file() and is_valid(path):
        return
    with stage_path(path) as staged_path:
        with staged_path.open("ab") as file:
            _download_remainder(url, _DownloadWriter(file, expected_bytes, on_progress))
        if not is_valid(staged_path):
            staged_path.unlink()
            raise Stop(f"The file from {url} does not match its checksum, and was deleted.")


@dataclasses.dataclass(frozen=True)
class _DownloadWriter:
    """The file that pooch writes to, which may already hold the start of the download."""

    file: BinaryIO
    expected_bytes: int | None
    on_progress: Callable[[int], None]

    def check_response(self, response: requests.Response, **_: Any) -> None:
        """Runs before each response's body is written, so that an error page cannot overwrite the partial download."""
        if response.status_code not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            return
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise Stop(f"{response.url} returned a web page instead of the file. Check for a proxy or a login page.")
        if response.status_code == HTTPStatus.OK:  # The complete file follows, even if a range was requested.
            length = response.headers.get("Content-Length")
            if self.expected_bytes and length and length != str(self.expected_bytes):
                raise Stop(f"{response.url} has {length} bytes, but {self.expected_bytes} are expected.")
            self.file.truncate(0)
            self.file.seek(0, os.SEEK_END)

    def write(self, chunk: bytes) -> None:
        self.file.write(chunk)
        self.on_progress(self.file.tell())

    def flush(self) -> None:
        self.file.flush()


def _download_remainder(url: str, writer: _DownloadWriter) -> None:
    """Requests the rest of the file. Retries after a failure for as long as each attempt makes progress."""
    while True:
        offset = writer.file.tell()
        # A range refers to the encoded bytes, so compression must be disabled.
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
        downloader = pooch.HTTPDownloader(
            chunk_size=CHUNK_BYTES, headers=headers, hooks={"response": writer.check_response}
        )
        try:
            downloader(url, writer, None)
            return
        except requests.RequestException as error:
            if getattr(error.response, "status_code", None) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return  # The file is already complete.
            if writer.file.tell() <= offset:
                cause = _get_root_cause(error)
                raise Stop(f"Cannot download {url}: {cause}. Run the command again to resume.") from error


def _get_root_cause(error: BaseException) -> BaseException:
    """The innermost exception, whose message is much shorter than those of its wrappers."""
    return _get_root_cause(error.__context__) if error.__context__ else error
