"""Acceptance tests for GPU clusters. pytest imports this on every run, so it stays empty."""

__version__ = "0.2.0"
