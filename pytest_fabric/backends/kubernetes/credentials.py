"""Loads the API server's address and credentials from a kubeconfig or a service account."""
# mypy: allow-untyped-calls

import os
import threading
from collections.abc import Callable
from typing import Any

import yaml
from kubernetes import client, config

from pytest_fabric.backends.kubernetes.config import KubernetesConfig
from pytest_fabric.core.errors import InputError
from pytest_fabric.core.threads import call_with_timeout

_SERVICE_ACCOUNT_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_PLUGIN_TIMEOUT_SECONDS = 180  # Long enough for an interactive login in a browser.


class KubeconfigCredentials:
    """Every method may run a credential plugin, and raises InputError if the plugin times out."""

    def __init__(self, settings: KubernetesConfig) -> None:
        self.configuration: Any = client.Configuration()
        self._settings = settings
        self._plugin_lock = threading.Lock()
        self._has_timed_out = False
        self.namespace = self.reload()

    def reload(self) -> str:
        return self._call_with_plugin_timeout(
            lambda: _load_kubeconfig(self._settings, self.configuration)
        )

    def get_headers(self) -> dict[str, str]:
        auth_methods = self._call_with_plugin_timeout(self.configuration.auth_settings).values()
        return {method["key"]: method["value"] for method in auth_methods if method["value"]}

    def _call_with_plugin_timeout[Result](self, function: Callable[[], Result]) -> Result:
        def call_under_lock() -> Result:
            with self._plugin_lock:
                try:
                    return function()
                finally:
                    self._has_timed_out = False

        # Fail fast while a plugin that timed out is still running.
        if not (self._has_timed_out and self._plugin_lock.locked()):
            try:
                return call_with_timeout(_PLUGIN_TIMEOUT_SECONDS, call_under_lock)
            except TimeoutError:
                self._has_timed_out = True
        raise InputError(
            f"the kubeconfig's credential plugin timed out after {_PLUGIN_TIMEOUT_SECONDS:g} s; "
            "check that kubectl works here"
        )


def _load_kubeconfig(settings: KubernetesConfig, configuration: Any) -> str:
    """Load the credentials into `configuration` and return the context's namespace."""
    default_path = os.path.expanduser("~/.kube/config")
    file = str(settings.kubeconfig or os.environ.get("KUBECONFIG") or default_path)
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not settings.context
    try:
        if in_pod and file == default_path and not os.path.exists(default_path):
            file = "this pod's service account"
            config.load_incluster_config(configuration)
            with open(_SERVICE_ACCOUNT_NAMESPACE_FILE, encoding="utf-8") as namespace:
                return namespace.read().strip()
        merged = config.kube_config.KubeConfigMerger(file).config
        if merged is None:
            raise InputError(f"{file} does not exist. Set kubernetes.kubeconfig.")
        loader = config.kube_config.KubeConfigLoader(
            merged, settings.context, config_base_path=None
        )
        loader.load_and_set(configuration)
        return str(loader.current_context["context"].get("namespace") or "default")
    except yaml.YAMLError as error:  # Its message quotes the line, which may contain a token.
        mark = getattr(error, "problem_mark", None)
        raise InputError(f"{file}{f':{mark.line + 1}' if mark else ''}: not valid YAML") from None
    except (config.ConfigException, OSError) as error:
        raise InputError(f"cannot use {file} to connect to Kubernetes: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{file} is not a kubeconfig file") from None
