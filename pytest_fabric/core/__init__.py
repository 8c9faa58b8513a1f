"""Requests, findings, metrics, errors, units, hostlists and the extension registry."""
