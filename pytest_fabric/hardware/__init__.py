"""What is read on a node, how it is parsed, and how it is simulated."""
