"""Loads the plugin in a checkout, whether or not the package is installed."""

import pytest

_PLUGIN = "pytest_fabric.plugin"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    if not pluginmanager.has_plugin(_PLUGIN):
        pluginmanager.import_plugin(_PLUGIN)
        # It is too late for the hook in which the installed plugin adds this option.
        pluginmanager.get_plugin(_PLUGIN).add_target_option(parser)  # type: ignore[union-attr]
