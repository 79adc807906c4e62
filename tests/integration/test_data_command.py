"""`experiments.data`, against a server on 127.0.0.1. The `server` fixture replaces every real URL with it."""

import dataclasses
import hashlib
import http.server
import io
import json
import runpy
import shutil
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from simgrl_jax.data import catalog, clips, downloads, fetching, scanning
from simgrl_jax.data.fetching import fetch_data_sets
from simgrl_jax.data.photographs import find_photographs
from simgrl_jax.envs.modes import resolve_mode
from simgrl_jax.errors import Refusal


def make_jpeg(seed):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(48, 48, 3), dtype=np.uint8)).save(file, "JPEG")
    return file.getvalue()


def make_archive(name, files):
    """The bytes of an archive of `files`. A `str` content becomes a symlink to that target."""
    file = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(file, "w") as archive:
            for path, content in files.items():
                archive.writestr(path, content)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def read_visible_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(path): (directory / path).read_bytes() for path in paths if not path.name.startswith(".")}


CLIPS = {"video_easy/video0.mp4": b"hello\n"} | {f"video_hard/video{n}.mp4": b"clip %d" % n for n in range(3)}
FRAMES = {f"DAVIS/JPEGImages/480p/{video}/0000{n}.jpg": make_jpeg(n) for video in ("bear", "bus") for n in range(2)}
TRAINING = {f"data_256/a/{kind}/{n}.jpg": make_jpeg(n) for kind in ("abbey", "alley") for n in range(5)}
VALIDATION = {f"val_256/{n}.jpg": make_jpeg(10 + n) for n in range(5)}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name, status, kind = self.server, self.path[1:], 200, "application/octet-stream"
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.requests.append((name, start))
        fault = server.faults.pop(0) if server.faults else None
        if callable(fault):
            fault()
        body = server.files.get(name)
        if body is None or isinstance(fault, int):
            return self.send_error(fault or 404)
        if fault in ("text/html", "text/plain"):
            body, kind = b"Please sign in.", fault
        elif start and server.supports_ranges:
            if start >= len(body):
                return self.send_error(416)
            status, body = 206, body[start:]
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write({"truncate": body[:4096], "corrupt": body[::-1]}.get(fault, body))

    def log_message(self, *_):
        pass


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGRL_DATA_DIR", str(tmp_path / "data [x]"))
    monkeypatch.setenv("SIMGRL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "data [x]"


@pytest.fixture(autouse=True)
def server(data_directory, tmp_path, monkeypatch):
    """Serves small substitutes for the data sets. Each item of `faults` is injected into one response."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.files, server.requests, server.faults, server.supports_ranges = dict(CLIPS), [], [], True
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "CHUNK_BYTES", 1024)
    for name, data_set in catalog.DATA_SETS.items():
        monkeypatch.setitem(catalog.DATA_SETS, name, dataclasses.replace(data_set, base_url=server.url))

    def publish_archive(name, files, count):
        data_set = catalog.DATA_SETS[name]
        content = server.files[data_set.archive.file] = make_archive(data_set.archive.file, files)
        archive = dataclasses.replace(data_set.archive, sha256=hashlib.sha256(content).hexdigest())
        catalog.DATA_SETS[name] = dataclasses.replace(data_set, archive=archive, size_bytes=len(content), count=count)

    server.publish_archive = publish_archive
    publish_archive("davis", FRAMES | {"DAVIS/Annotations/480p/bear/00000.png": b"mask"}, 2)
    publish_archive("places365", TRAINING, 10)
    publish_archive("places365_val", VALIDATION, 5)
    rows = ["file\tgit_blob_sha1\tsha256", "video_easy/video0.mp4\tce013625030ba8dba906f756967f9e9ca394464a\t"]
    rows += [f"{name}\t\t{hashlib.sha256(CLIPS[name]).hexdigest()}" for name in CLIPS if "hard" in name]
    (tmp_path / "clips.tsv").write_text("\n".join(rows))
    monkeypatch.setattr(clips, "CHECKSUM_FILE", tmp_path / "clips.tsv")

    threading.Thread(target=server.serve_forever, args=(0.005,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def run_data_command(monkeypatch, capsys):
    """A function that runs the command with --json. It returns the exit status, the rows by name, and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["data", *map(str, arguments), "--json"])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_module("experiments.data", run_name="__main__")
        output, messages = capsys.readouterr()
        return int(exit_info.value.code), {row["name"]: row for row in json.loads(output or "[]")}, messages

    return run


def test_list_reports_sizes_and_states_without_writes_or_requests(run_data_command, data_directory, server):
    status, rows, messages = run_data_command("list")
    assert (status, {row["state"] for row in rows.values()}, data_directory.exists()) == (0, {"missing"}, False)
    assert "60 MB" in messages and "at least 27 MB" in messages and rows["video_hard"]["download_bytes"] == 59_694_569
    write_files(data_directory, dict(list(CLIPS.items())[:2]))
    assert [row["state"] for row in run_data_command("list")[1].values()][:3] == ["present", "incomplete", "missing"]
    assert not server.requests


def test_fetch_installs_each_data_set_and_is_idempotent(run_data_command, data_directory, server):
    status, rows, messages = run_data_command("fetch", *catalog.DATA_SETS)
    assert (status, [row["count"] for row in rows.values()]) == (0, [1, 3, 2, 10, 5])
    extracted = {"davis": FRAMES, "places365": TRAINING, "places365_val": VALIDATION}
    expected = CLIPS | {f"{name}/{path}": file for name, files in extracted.items() for path, file in files.items()}
    assert {
        path: file for path, file in read_visible_files(data_directory).items() if not path.endswith(".lock")
    } == expected
    assert (
        messages.index("video_hard: 60 MB from") < messages.index("%") and "Downloading val_256.tar: 100%" in messages
    )
    assert rows["video_hard"]["hash"] == resolve_mode("video_hard").digest
    assert all(rows[name]["hash"] == find_photographs(name).digest for name in ("places365", "places365_val"))

    server.requests.clear()
    assert run_data_command("fetch", *catalog.DATA_SETS)[:2] == run_data_command("verify")[:2] == (0, rows)
    assert not server.requests


def test_mirror_url_replaces_publisher_url(server):
    server.files = {f"mirror/{name}": content for name, content in server.files.items()}
    reports = fetch_data_sets(["Video-Easy", "davis"], f"{server.url}/mirror/")
    assert [report.state for report in reports] == ["present", "present"]


def test_only_missing_and_corrupt_clips_are_fetched_again(run_data_command, data_directory, server):
    write_files(data_directory, {"video_hard/video0.mp4": b"clip 0", "video_hard/video2.mp4": b"<html>"})
    status, rows, _ = run_data_command("verify")
    assert (status, list(rows), rows["video_hard"]["bad_files"]) == (1, ["video_hard"], ["video1.mp4", "video2.mp4"])
    assert run_data_command("fetch", "video_hard")[0] == 0
    assert server.requests == [("video_hard/video1.mp4", 0), ("video_hard/video2.mp4", 0)]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes_or_restarts_without_range_support(data_directory, server, supports_ranges):
    server.faults, server.supports_ranges = ["truncate"], supports_ranges
    assert fetch_data_sets(["places365_val"])[0].problem is None
    assert [start for _, start in server.requests] == [0, 4096]
    assert read_visible_files(data_directory / "places365_val") == VALIDATION


@pytest.mark.parametrize("fault, message", [(503, "503"), ("text/html", "web page"), ("text/plain", "has 15 bytes")])
def test_error_page_is_rejected_and_partial_download_is_kept(run_data_command, data_directory, server, fault, message):
    server.faults = ["truncate", fault]
    status, rows, _ = run_data_command("fetch", "places365_val", "video_easy")
    assert (status, [row["state"] for row in rows.values()]) == (1, ["missing", "present"])
    assert message in rows["places365_val"]["problem"]
    assert not list(data_directory.rglob("val_256*"))
    assert run_data_command("fetch", "places365_val")[0] == 0
    assert server.requests[-1] == ("val_256.tar", 4096)


def test_retries_stop_when_download_makes_no_progress(server):
    server.faults, server.supports_ranges = ["truncate"] * 9, False
    assert "Cannot download" in fetch_data_sets(["places365_val"])[0].problem
    assert len(server.requests) == 2


@pytest.mark.parametrize("name", ["video_easy", "video_hard", "davis"])
def test_a_download_with_the_wrong_checksum_is_deleted(data_directory, server, name):
    server.faults = ["corrupt"]
    assert "does not match its checksum" in fetch_data_sets([name])[0].problem
    assert [path.suffix for path in data_directory.rglob("*") if path.is_file()] == [".lock"]
    assert fetch_data_sets([name])[0].state == "present"


@pytest.mark.parametrize("name", [".partial-val_256.tar", "val_256.tar"])
def test_fetch_killed_after_download_completes_without_downloading_again(data_directory, server, name):
    write_files(
        data_directory,
        {f".downloads/{name}": server.files["val_256.tar"], "places365_val/.partial-val_256/9.jpg": b"half"},
    )
    assert fetch_data_sets(["places365_val"])[0].count == 5
    assert all(start for _, start in server.requests)
    assert read_visible_files(data_directory / "places365_val") == VALIDATION


def test_concurrent_fetch_waits_for_lock_and_downloads_nothing(server, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(fetching, "print", lambda text, flush: "Waiting" in text and waiting.set(), raising=False)
    server.faults = [lambda: waiting.wait(60)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fetch_data_sets, [["places365_val"]] * 2)
    assert (first, first[0].state, len(server.requests), waiting.is_set()) == (second, "present", 1, True)


@pytest.mark.parametrize(
    "name, entry, content",
    [
        ("places365_val", "val_256/../../../escaped.jpg", b"x"),
        ("places365_val", "{tmp_path}/escaped.jpg", b"x"),
        ("places365_val", "val_256/escaped.jpg", "../.."),
        ("davis", "DAVIS/JPEGImages/480p/../../../../../escaped.jpg", b"x"),
    ],
)
def test_archive_with_path_traversal_entry_is_rejected(server, tmp_path, name, entry, content):
    server.publish_archive(name, VALIDATION | FRAMES | {entry.format(tmp_path=tmp_path): content}, 5)
    [report] = fetch_data_sets([name])
    assert report.state == "missing" and "escaped.jpg' could escape" in report.problem
    assert not list(tmp_path.rglob("escaped.jpg"))


@pytest.mark.parametrize("subdirectory", ["", "src/env/data"])
def test_clips_are_imported_from_checkout(run_data_command, data_directory, server, tmp_path, subdirectory):
    write_files(tmp_path / "checkout" / "src/env/data", CLIPS)
    status, rows, _ = run_data_command("fetch", "--from", tmp_path / "checkout" / subdirectory)
    shutil.rmtree(tmp_path / "checkout")
    assert (status, list(rows), server.requests) == (0, ["video_easy", "video_hard"], [])
    assert resolve_mode("video_hard").clip_count == 3


def test_only_valid_clips_are_imported_from_corrupt_copy(data_directory, tmp_path):
    copy = write_files(tmp_path / "renamed", {"video0.mp4": b"clip 0", "video1.mp4": b"clip"})
    [report] = fetch_data_sets(["video_hard"], copy)
    assert report.state == "faulty" and "video1.mp4, video2.mp4" in report.problem
    assert list(read_visible_files(data_directory / "video_hard")) == ["video0.mp4"]


def test_extracted_copies_are_symlinked_and_not_modified(data_directory, tmp_path):
    files = {
        path.replace("data_256", "places365_standard/train").replace("val_256", "places365_standard/val"): content
        for path, content in (FRAMES | TRAINING | VALIDATION).items()
    }
    copy = write_files(tmp_path / "local", files)
    for _ in range(2):
        counts = {report.name: report.count for report in fetch_data_sets([], copy)}
        assert counts == {"davis": 2, "places365": 10, "places365_val": 5}
        assert (data_directory / "davis/DAVIS/JPEGImages/480p/bus/00001.jpg").samefile(copy / list(FRAMES)[-1])
        assert find_photographs("places365").directory == copy / "places365_standard/train"
        copy = copy.rename(f"{copy} moved")
    assert sum(path.is_file() for path in copy.rglob("*")) == len(files)


@pytest.mark.parametrize(
    "name, files, message",
    [("places365", TRAINING, "holds 9 images, and places365 has 10"), ("davis", FRAMES, "corrupt: bear/00000.jpg.")],
)
def test_incomplete_copy_is_not_imported(tmp_path, name, files, message):
    [report] = fetch_data_sets([name], write_files(tmp_path / "local", dict(list(files.items())[1:])))
    assert report.state == "missing" and message in report.problem


def test_local_archive_is_verified_extracted_and_kept(data_directory, server, tmp_path):
    content = server.files["val_256.tar"]
    local_copy = write_files(tmp_path / "local", {"val_256.tar": content[:-1], "val_256 (1).tar": content})
    assert "does not match the checksum" in fetch_data_sets(["places365_val"], local_copy)[0].problem
    assert fetch_data_sets([], local_copy / "val_256 (1).tar")[0].state == "present"
    assert (read_visible_files(data_directory / "places365_val"), len(read_visible_files(local_copy))) == (
        VALIDATION,
        2,
    )


def test_verify_lists_modified_and_missing_files(run_data_command, data_directory):
    run_data_command("fetch", "places365_val")
    write_files(data_directory / "places365_val", {"val_256/1.jpg": make_jpeg(99)})
    (data_directory / "places365_val/val_256/3.jpg").unlink()
    status, rows, messages = run_data_command("verify", "places365_val", "davis")
    assert (status, rows["places365_val"]["bad_files"], rows["davis"]["state"]) == (1, ["1.jpg", "3.jpg"], "missing")
    assert run_data_command("fetch", "places365_val")[1]["places365_val"] == rows["places365_val"]
    assert "experiments.data fetch places365_val" in messages and "experiments.data fetch davis" in messages


def test_verify_decodes_every_image_of_large_directory(run_data_command, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_THOROUGH_FILES", 0)
    directory = write_files(
        tmp_path / "photos", TRAINING | {"truncated.jpg": make_jpeg(0)[:1000], "page.jpg": b"<html>"}
    )
    status, rows, _ = run_data_command("verify", directory)
    assert (status, rows[str(directory)]["count"], rows[str(directory)]["bad_files"]) == (
        1,
        10,
        ["page.jpg", "truncated.jpg"],
    )


def test_verify_names_ignored_files_without_failing(run_data_command, tmp_path):
    directory = write_files(tmp_path / "photos", {"a.jfif": make_jpeg(0), "raw/b.cr3": b"sensor data"})
    status, rows, output = run_data_command("verify", directory)
    assert (status, rows[str(directory)]["count"], rows[str(directory)]["ignored_files"]) == (0, 1, ["raw/b.cr3"])
    assert "Ignored files that are not images: raw/b.cr3." in output


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("fetch", "Specify the data sets to fetch: video_easy (at least 27 MB)"),
        ("fetch davis places356", "Did you mean places365"),
        ("fetch --from absent", "absent does not exist"),
        ("fetch --from .", "Found no video_easy or"),
        ("fetch davis --from clips.tsv", "480p/, DAVIS-2017-trainval-480p.zip"),
        ("verify", "no data set to verify"),
        ("verify absent", "not a directory"),
        ("verify ~absent", "not a directory"),
        ("list --from .", "--from applies only to fetch"),
    ],
)
def test_invalid_arguments_are_rejected_without_side_effects(
    run_data_command, data_directory, server, monkeypatch, arguments, message
):
    monkeypatch.chdir(data_directory.parent)
    status, _, messages = run_data_command(*arguments.split())
    assert (status, message in messages, data_directory.exists(), server.requests) == (2, True, False, []), messages


def test_full_or_unwritable_data_directory_is_rejected(data_directory, server):
    catalog.DATA_SETS["davis"] = dataclasses.replace(catalog.DATA_SETS["davis"], size_bytes=10**16)
    with pytest.raises(Refusal, match=r"needs 21,500,000\.0 GB .* free"):
        fetch_data_sets(["davis"])
    data_directory.touch()
    with pytest.raises(Refusal, match="Cannot write to"):
        fetch_data_sets(["video_easy"])
    assert not server.requests
