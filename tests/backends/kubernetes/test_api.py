"""Tests the API client against a loopback HTTP server that injects rare failures."""

import json
import os
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_fabric.backends.kubernetes.config import KubernetesConfig
from pytest_fabric.core.internal_errors import capture_errors
from pytest_fabric.core.threads import iterate_completed
from tests.backends.kubernetes.harness import NO_PROXY
from tests.lab.common import write
from tests.lab.kubernetes_files import write_kubeconfig

api = pytest.importorskip("pytest_fabric.backends.kubernetes.api")
CREDENTIALS = "pytest_fabric.backends.kubernetes.credentials"
EMPTY = (200, {"items": None})


@pytest.fixture
def serve_api(tmp_path, monkeypatch):
    """Return a server factory; `handle_request` returns (status, body), or None to disconnect."""
    for name in (*NO_PROXY, "http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)

    @contextmanager
    def serve(handle_request, user=None, timeout=120):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                if response := handle_request(self):
                    self.send_response(response[0])
                    self.send_header("Retry-After", "0")
                    self.end_headers()
                    self.wfile.write(json.dumps(response[1]).encode())

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            url = f"http://127.0.0.1:{server.server_port}"
            file = write_kubeconfig(tmp_path / "config", url, "", user or {"token": "t"})
            try:
                with closing(
                    api.KubernetesClient(KubernetesConfig(kubeconfig=file), timeout)
                ) as client:
                    yield client
            finally:
                server.shutdown()

    return serve


def build_page(name, continue_token=""):
    return 200, {"items": [name], "metadata": {"continue": continue_token}}


def test_list_is_complete_after_throttling_empty_page_and_expired_snapshot(serve_api):
    responses = [(429, {}), build_page("stale", "1"), (410, {}), build_page("a", "2")]
    responses += [(200, {"items": [], "metadata": {"continue": "3"}}), (503, {}), build_page("b")]
    with serve_api(lambda _: responses.pop(0)) as client:
        assert client.list("nodes", None) == ["a", "b"]


def test_a_token_that_was_replaced_is_read_again(serve_api, tmp_path):
    token = write(tmp_path / "token", "old")

    def handle_request(request):
        return EMPTY if request.headers["Authorization"] == "Bearer new" else (401, {})

    with serve_api(handle_request, {"tokenFile": str(token)}) as client:
        with pytest.raises(api.ApiError, match="credentials are missing or were rejected"):
            client.list("nodes", None)
        token.write_text("new")
        assert client.list("nodes", None) == []


def test_hanging_credential_plugin_times_out_once(serve_api, tmp_path, monkeypatch):
    version, fifo = "client.authentication.k8s.io/v1", write(tmp_path / "gate", "")
    status = {"token": "t", "expirationTimestamp": "2000-01-01T00:00:00Z"}
    plugin_output = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    arguments = ["-c", 'cat "$0"; echo "$1"', str(fifo), plugin_output]
    plugin = {"apiVersion": version, "command": "sh", "args": arguments}
    with serve_api(lambda _: EMPTY, {"exec": plugin}) as client:
        assert client.list("nodes", None) == []
        fifo.unlink()
        os.mkfifo(fifo)
        try:
            for seconds in (1, 3600):
                monkeypatch.setattr(f"{CREDENTIALS}._PLUGIN_TIMEOUT_SECONDS", seconds)
                with pytest.raises(api.ApiError, match="credential plugin timed out"):
                    client.list("nodes", None)

        finally:
            fifo.write_text("")


def test_requests_fail_fast_after_a_server_timeout(serve_api):
    requested_paths, finished = [], threading.Event()

    def block_request(request):
        requested_paths.append(request.path)
        finished.wait()

    with serve_api(block_request, timeout=0.5) as client:
        responses = list(
            iterate_completed(capture_errors(lambda n: client.list("pods", f"n{n}")), range(160))
        )
        finished.set()
    assert all("no response from" in response["error"] for _, response in responses)
    assert len(set(requested_paths)) < len(responses)
