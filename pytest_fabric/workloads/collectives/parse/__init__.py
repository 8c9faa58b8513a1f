"""Parses the output of nccl-tests and the messages that NCCL logs with it."""
