"""Runs ibnetdiscover on the InfiniBand subnet of one port."""

from shlex import quote

from pytest_fabric.agent.commands import capture_script
from pytest_fabric.agent.protocol import Message


def discover(result: Message, spec: Message) -> None:
    script = f"ibnetdiscover -C {quote(spec['device'])} -P {spec['port']:d}"
    result["ibnetdiscover"] = capture_script(script, spec["timeout"])
