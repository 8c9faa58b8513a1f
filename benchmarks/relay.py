"""A TCP relay that adds latency: python relay.py SECONDS ADDRESS...

It forwards port 2222 of 127.b.c.d to port 22 of 10.b.c.d, with a delay of SECONDS per direction.
At EOF on stdin, it prints the number of round trips of each connection.
"""

import asyncio
import json
import sys
from contextlib import suppress
from itertools import groupby

PORT = 2222


def to_loopback_address(address: str) -> str:
    return f"127.{address.partition('.')[2]}"


async def _forward(
    source: asyncio.StreamReader,
    sink: asyncio.StreamWriter,
    delay: float,
    sender: str,
    senders: list[str],
) -> None:
    call_later = asyncio.get_running_loop().call_later
    with suppress(ConnectionError):
        while data := await source.read(1 << 16):
            senders.append(sender)
            call_later(delay, sink.write, data)
    call_later(delay, sink.close)


async def _serve(delay: float, addresses: list[str]) -> None:
    hosts = {to_loopback_address(address): address for address in addresses}
    connections: list[list[str]] = []

    async def connect(
        client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter
    ) -> None:
        host_reader, host_writer = await asyncio.open_connection(
            hosts[client_writer.get_extra_info("sockname")[0]], 22
        )
        connections.append(senders := [])
        await asyncio.gather(
            _forward(client_reader, host_writer, delay, "client", senders),
            _forward(host_reader, client_writer, delay, "host", senders),
        )

    await asyncio.start_server(connect, list(hosts), PORT)
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(
        json.dumps(
            [
                sum(sender == "client" for sender, _ in groupby(connection))
                for connection in connections
            ]
        )
    )


if __name__ == "__main__":
    asyncio.run(_serve(float(sys.argv[1]), sys.argv[2:]))
