"""A loopback relay in front of a port: it can add a round trip, fall silent, or cut its connections."""

import asyncio
import contextlib
import threading


class Relay:
    def __init__(self, targets, rtt_s=0.0):
        self.rtt_s = rtt_s
        self.silent = False
        self.connections = 0
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._servers = [self._loop.run_until_complete(self._listen(target)) for target in targets]
        self.ports = [server.sockets[0].getsockname()[1] for server in self._servers]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    async def _listen(self, target):
        return await asyncio.start_server(lambda *pipes: self._serve(target, *pipes), "127.0.0.1", 0)

    async def _serve(self, target, reader, writer):
        self.connections += 1
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            await asyncio.sleep(self.rtt_s)  # The TCP handshake.
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
            self._writers |= {writer, far_writer}
            await asyncio.gather(self._pass_on(reader, far_writer), self._pass_on(far_reader, writer))
            self._writers -= {writer, far_writer}

    async def _pass_on(self, reader, writer):
        queue = asyncio.Queue(256)

        async def receive():
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 16):
                    await queue.put((self._loop.time() + self.rtt_s / 2, data))
            await queue.put((self._loop.time() + self.rtt_s / 2, b""))

        receiving = asyncio.create_task(receive())
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while True:
                due, data = await queue.get()
                await asyncio.sleep(due - self._loop.time())
                while self.silent and not writer.is_closing():
                    await asyncio.sleep(0.05)
                if not data or writer.is_closing():
                    break
                writer.write(data)
                await writer.drain()
        receiving.cancel()

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [writer.transport.abort() for writer in self._writers])

    def close(self):
        async def finish():
            for server in self._servers:
                server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(finish(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
