"""A Kubernetes API client with retries and timeouts. It returns objects as parsed JSON."""
# mypy: allow-untyped-calls

import json
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import urllib3
import websocket
from kubernetes import client
from kubernetes.stream import ws_client

from pytest_fabric.backends.kubernetes.config import KubernetesConfig
from pytest_fabric.backends.kubernetes.credentials import KubeconfigCredentials
from pytest_fabric.backends.kubernetes.state import ATTACHMENTS
from pytest_fabric.core.errors import InputError

RawObject = dict[str, Any]
RawObjects = list[RawObject]
PAGE_SIZE = 500
API_VERSIONS = {
    **dict.fromkeys(("nodes", "pods", "events"), "v1"),
    "jobs": "batch/v1",
    "deployments": "apps/v1",
    "selfsubjectaccessreviews": "authorization.k8s.io/v1",
    "mpijobs": "kubeflow.org/v2beta1",
    ATTACHMENTS: "k8s.cni.cncf.io/v1",
    "clusterpolicies": "nvidia.com/v1",
    "nicclusterpolicies": "mellanox.com/v1alpha1",
    "devices": "scheduling.koordinator.sh/v1alpha1",
}
_MAX_CONCURRENT_REQUESTS = 16
_LIST_ATTEMPTS = 3
# Retrying a POST is safe, because every created object has a unique name.
_RETRIES = urllib3.Retry(
    5,
    connect=2,
    read=2,
    other=2,
    redirect=False,
    allowed_methods=None,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.3,
    raise_on_status=False,
)


class ApiError(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class KubernetesClient:
    def __init__(self, settings: KubernetesConfig, timeout: float) -> None:
        self._credentials = KubeconfigCredentials(settings)
        self._configuration = self._credentials.configuration
        self._configuration.connection_pool_maxsize = _MAX_CONCURRENT_REQUESTS
        self.namespace = settings.namespace or self._credentials.namespace
        self._host = self._configuration.host.rstrip("/")
        self._timeout = timeout
        self._request_slots = threading.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._last_connection_error = ""
        self._backoff_until = 0.0
        try:
            self._pool = client.ApiClient(self._configuration).rest_client.pool_manager
        except ValueError as error:
            raise InputError(f"cannot connect to Kubernetes: {error}") from None

    def close(self) -> None:
        self._pool.clear()

    def reset_backoff(self) -> None:
        """Allow the next request even if the server has just timed out."""
        self._backoff_until = 0

    def list(self, resource: str, namespace: str | None, **selectors: str) -> RawObjects:
        for _ in range(_LIST_ATTEMPTS - 1):
            try:
                return self._fetch_pages(resource, namespace, selectors)
            except ApiError as error:
                if error.status != HTTPStatus.GONE:  # The continue token expired.
                    raise
        return self._fetch_pages(resource, namespace, selectors)

    def create(self, resource: str, manifest: RawObject, *, namespaced: bool = True) -> RawObject:
        url = self._build_url(
            resource, self.namespace if namespaced else None, fieldValidation="Strict"
        )
        try:
            return self._request_json("POST", url, manifest)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # An earlier attempt created the object.
                raise
        return self._request_json(
            "GET", self._build_url(resource, self.namespace, manifest["metadata"]["name"])
        )

    def delete(self, resource: str, selector: str) -> None:
        options = {"labelSelector": selector, "propagationPolicy": "Background"}
        self._request_json("DELETE", self._build_url(resource, self.namespace, **options))

    def read_log(self, pod: str, container: str, max_bytes: int) -> str:
        url = self._build_url(
            "pods", self.namespace, f"{pod}/log", container=container, limitBytes=max_bytes
        )
        return self._send("GET", url).decode(errors="replace")

    def execute(self, pod: str, container: str, argv: tuple[str, ...]) -> websocket.WebSocket:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), "true")
        url = self._build_url(
            "pods", self.namespace, f"{pod}/exec", container=container, command=argv, **streams
        )
        websocket.setdefaulttimeout(self._timeout)  # The official client sets no timeout.
        try:
            with self._acquire_request_slot():
                connection: websocket.WebSocket = ws_client.create_websocket(
                    self._configuration, ws_client.get_websocket_url(url), self._get_headers()
                )
        except websocket.WebSocketBadStatusException as error:
            raise _build_api_error(error.status_code, error.resp_body or b"") from None
        except (websocket.WebSocketException, OSError) as error:
            raise ApiError(f"no response from {self._host}: {error}") from None
        connection.settimeout(None)
        return connection

    def _fetch_pages(
        self, resource: str, namespace: str | None, selectors: Mapping[str, str]
    ) -> RawObjects:
        items: RawObjects = []
        continue_token = ""
        while True:
            options = {**selectors, "limit": PAGE_SIZE, "continue": continue_token}
            page = self._request_json("GET", self._build_url(resource, namespace, **options))
            if "items" not in page:
                raise ApiError(f"{self._host} returned a response that is not a list")
            items += page["items"] or []
            if not (continue_token := page.get("metadata", {}).get("continue", "")):
                return items

    def _build_url(
        self, resource: str, namespace: str | None, name: str = "", /, **options: Any
    ) -> str:
        version = API_VERSIONS[resource]
        root = f"apis/{version}" if "/" in version else f"api/{version}"
        path = (root, namespace and f"namespaces/{namespace}", resource, name)
        return f"{self._host}/{'/'.join(filter(None, path))}?{urlencode(options, doseq=True)}"

    def _get_headers(self) -> dict[str, str]:
        try:
            return self._credentials.get_headers()
        except InputError as error:
            raise ApiError(str(error)) from None

    def _request_json(self, method: str, url: str, body: RawObject | None = None) -> RawObject:
        try:
            return dict(json.loads(self._send(method, url, body)))
        except (ValueError, TypeError):
            raise ApiError(f"{self._host} returned a response that is not a JSON object") from None

    @contextmanager
    def _acquire_request_slot(self) -> Iterator[None]:
        with self._request_slots:
            if time.monotonic() < self._backoff_until:
                raise ApiError(self._last_connection_error)
            yield

    def _send(self, method: str, url: str, body: RawObject | None = None) -> bytes:
        response = self._request(method, url, body, self._get_headers())
        # The official client refreshes a token only if it has an expiry time.
        if response.status == HTTPStatus.UNAUTHORIZED:
            with suppress(InputError):
                self._credentials.reload()
            response = self._request(method, url, body, self._get_headers())
        if response.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise _build_api_error(response.status, response.data)
        return bytes(response.data)

    def _request(
        self, method: str, url: str, body: RawObject | None, headers: dict[str, str]
    ) -> Any:
        with self._acquire_request_slot():
            started_at = time.monotonic()
            try:
                return self._pool.request(
                    method, url, json=body, headers=headers, timeout=self._timeout, retries=_RETRIES
                )
            except urllib3.exceptions.HTTPError as error:
                cause = getattr(error, "reason", error)
                self._last_connection_error = (
                    f"no response from {self._host}: {cause.__cause__ or cause}"
                )
            # Fail fast for as long as this request took, or every node would time out in sequence.
            if "/log?" not in url:  # A log request waits for the kubelet.
                self._backoff_until = 2 * time.monotonic() - started_at
            raise ApiError(self._last_connection_error)


def _build_api_error(status: int, body: bytes | str) -> ApiError:
    try:
        message = str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        message = f"HTTP status {status}"
    # If a credential plugin fails, the official client sends the request anonymously.
    if status == HTTPStatus.UNAUTHORIZED or '"system:anonymous"' in message:
        message = "the credentials are missing or were rejected; check that kubectl works here"
    return ApiError(message, status)
