"""Reading the keys of an SSH agent."""

import asyncio
import tempfile

import asyncssh
from asyncssh.packet import Byte, String, UInt32

from fleetctl.transport.identities import Identities


async def test_a_cancelled_login_leaves_the_agents_keys_to_the_others():
    key, asked = asyncssh.generate_private_key("ssh-ed25519"), asyncio.Event()

    async def answer_all_but_the_first(reader, writer):
        await reader.readexactly(5)
        if asked.is_set():
            writer.write(String(Byte(12) + UInt32(1) + String(key.public_data) + String("")))
        else:
            asked.set()
            await reader.read()
        writer.close()

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        async with await asyncio.start_unix_server(answer_all_but_the_first, path := f"{folder}/agent"):
            identities = Identities(None)
            first = asyncio.create_task(identities.keys_in_agent(path))
            await asked.wait()
            first.cancel()
            await asyncio.wait([first])
            found = await identities.keys_in_agent(path)
            identities.close()
    assert first.cancelled() and [one.public_data for one in found] == [key.public_data]
