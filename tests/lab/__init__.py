"""Real servers for integration tests."""
