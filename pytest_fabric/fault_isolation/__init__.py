"""Isolates slow or faulty parts. It plans and interprets measurements; the caller runs them."""
