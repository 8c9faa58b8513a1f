"""Benchmarks of the plugin against baseline tools. docs/performance.md has the results."""
