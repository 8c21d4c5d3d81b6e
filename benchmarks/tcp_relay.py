"""A TCP relay on loopback, which stands for a network link: `python tcp_relay.py LISTEN_PORT TARGET_PORT`."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy_stream(reader, writer):
    with suppress(OSError), closing(writer):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def run_relay(listen_port, target_port):
    async def relay_connection(client_reader, client_writer):
        with suppress(OSError), closing(client_writer):
            target_reader, target_writer = await asyncio.open_connection("127.0.0.1", target_port)
            await asyncio.gather(copy_stream(client_reader, target_writer), copy_stream(target_reader, client_writer))

    server = await asyncio.start_server(relay_connection, "127.0.0.1", listen_port)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(run_relay(*map(int, sys.argv[1:])))
