"""The ways to reach nodes and to launch jobs on them."""
