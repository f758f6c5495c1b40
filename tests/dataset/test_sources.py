"""Fetching data files by URL, from a local HTTP server and a local S3 server."""

import gzip
import io
import shutil
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from explora.core.errors import InputError
from explora.core.supervisor import SupervisedService, find_free_port, is_listening
from explora.dataset import sources
from explora.dataset.sources import fetch_sources

from namespaces import run_in_network_namespace
from scripted import make_row, write_csv

CSV = b"text,label\n" + b"some words,red\n" * 50


class FileHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_headers(self.server.head_status or self.server.status)

    def do_GET(self):
        self.server.download_count += 1
        self.server.body += self.server.appended_bytes
        self.send_headers(self.server.status)
        self.wfile.write(self.server.body)

    def send_headers(self, status):
        self.send_response(status)
        for name, value in (
            {"Content-Length": len(self.server.body)} | self.server.extra_headers
        ).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        vars(server).update(
            status=200,
            head_status=None,
            body=CSV,
            appended_bytes=b"",
            download_count=0,
            extra_headers={},
        )
        server.url = f"http://me:secret@127.0.0.1:{server.server_port}/t.csv?signature=secret"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "server_settings",
    [
        {},
        {"head_status": 403},  # a presigned URL permits only GET
        {"extra_headers": {"Content-Length": None}},
        {"extra_headers": {"Content-Encoding": "gzip"}, "body": gzip.compress(CSV)},
    ],
)
def test_a_file_is_downloaded_once(http_server, server_settings):
    vars(http_server).update(server_settings)
    assert [source.content for source in fetch_sources(http_server.url, Path())] == [CSV]
    assert http_server.download_count == 1


@pytest.mark.parametrize("url_template", ["{}", "zip://t.csv::{}"])
@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (401, "answered 401 Unauthorized; check the credentials"),
        (403, "answered 403 Forbidden; check the credentials"),
        (404, "no such file"),
        (503, "answered 503 Service Unavailable; try again later"),
    ],
)
def test_http_error_names_its_cause_and_no_secret(http_server, url_template, status, cause):
    http_server.status = status
    with pytest.raises(InputError, match=cause) as raised:
        fetch_sources(url_template.format(http_server.url), Path())
    assert "secret" not in str(raised.value)


def test_a_file_in_an_archive_is_read(http_server):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zip_file:
        zip_file.writestr("t.csv", CSV)
    http_server.body = archive.getvalue()
    assert fetch_sources(f"zip://t.csv::simplecache::{http_server.url}", Path())[0].content == CSV


def test_connection_failure_is_not_reported_as_a_missing_file():
    with pytest.raises(InputError, match="Connect call failed"):
        fetch_sources(f"http://127.0.0.1:{find_free_port()}/t.csv", Path())


@pytest.mark.parametrize(
    ("server_settings", "cause"),
    [
        ({"appended_bytes": b"late,red\n"}, "changed while it was read"),
        ({"extra_headers": {"Content-Length": len(CSV) + 9}}, "not completed"),
        ({"extra_headers": {"Content-Length": None}, "body": CSV * 9}, "over the limit"),
    ],
)
def test_modified_truncated_or_oversized_download_is_rejected(
    http_server, monkeypatch, server_settings, cause
):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 2 * len(CSV))
    vars(http_server).update(server_settings)
    with pytest.raises(InputError, match=cause):
        fetch_sources(http_server.url, Path())


@pytest.mark.parametrize(
    ("scheme", "module", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")]
)
def test_a_missing_client_names_the_extra(scheme, module, extra):
    """The subprocess blocks the import of the storage client."""
    script = f"""
import sys
sys.modules[{module!r}] = None
from explora.dataset.sources import fetch_sources
fetch_sources("{scheme}://bucket/t.csv", None)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert f"pip install '.[{extra}]'" in process.stderr.splitlines()[-1]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("rclone"), reason="needs rclone")
@run_in_network_namespace
def test_a_run_reads_its_data_from_a_real_s3_server(project, tmp_path, monkeypatch):
    from s3fs import S3FileSystem

    (bucket := tmp_path / "s3" / "bucket").mkdir(parents=True)
    for part in (0, 1):
        write_csv(bucket / f"part{part}.csv", [make_row(index) for index in range(part, 400, 2)])
    port, rclone = find_free_port(), SupervisedService("rclone")
    serve_command = ["rclone", "serve", "s3", str(bucket.parent), f"--addr=127.0.0.1:{port}"]
    rclone.start([*serve_command, "--auth-key=key,secret", "--config=", "--log-level=DEBUG"], {})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    try:
        rclone.wait_until(lambda: is_listening(port))
        s3_summary = project.select("data.train=s3://bucket/part*.csv", "workspace=other")
        assert rclone.read_log().count("GET OBJECT") == 2, rclone.read_log()
        assert s3_summary["data"]["rows"] == 400
        assert s3_summary["exemplars"] == project.select()["exemplars"]
        for missing_url in ("s3://bucket/none.csv", "s3://bucket/none*.csv", "s3://none/part0.csv"):
            with pytest.raises(InputError, match="no such file"):
                fetch_sources(missing_url, tmp_path)

        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        S3FileSystem.clear_instance_cache()
        for forbidden_url in ("s3://bucket/part0.csv", "s3://bucket/part*.csv"):
            with pytest.raises(InputError, match="403 Forbidden; check the credentials"):
                fetch_sources(forbidden_url, tmp_path)
    finally:
        rclone.stop()
