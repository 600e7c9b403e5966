"""A channel's dealings with a kept agent and with the pace of logins."""

import asyncio
import io
from unittest.mock import Mock

import pytest

from fleetctl.transport.channel import Channel
from fleetctl.transport.pace import Turn
from fleetctl.transport.pipes import Loan, Pipes, Unreachable


def pipes_to(replies):
    return Pipes(io.BytesIO(), replies, asyncio.StreamReader(), lambda: None)


async def test_a_request_that_was_reported_as_failed_is_not_sent_later():
    kept, other = pipes_to(asyncio.StreamReader()), pipes_to(asyncio.StreamReader())
    logins = Mock(side_effect=[Unreachable("no answer"), other])

    async def log_in_again():
        return logins()

    kept.loan = Loan("token", log_in_again)
    channel = Channel(kept, 15)
    with pytest.raises(Unreachable):
        await channel.do("drain", drained=True)
    await channel.confirm()  # Every visit ends with this, unless an error leaves it.
    assert (logins.call_count, kept.stdin.getvalue(), other.stdin.getvalue()) == (1, b"", b"")
    other.close()


@pytest.mark.parametrize(("frames", "ends"), [(["beat"], True), (["need", "beat"], False)], ids=["waits", "compiles"])
async def test_an_agent_that_only_waits_gives_its_turn_to_the_next_login(monkeypatch, frames, ends):
    monkeypatch.setattr("fleetctl.transport.bootstrap.payload", lambda: b"")
    replies = asyncio.StreamReader()
    pipes = pipes_to(replies)
    pipes.turn = Turn(pace := Mock(), 15)
    channel = Channel(pipes, 15)
    replies.feed_data("".join(f'{channel.token}{{"{frame}":1}}\n' for frame in frames).encode())
    request = asyncio.create_task(channel.do("nothing"))
    while pipes.turn.heard_at is None:
        await asyncio.sleep(0)
    assert pace.take_back.called == ends
    replies.feed_data(f'{channel.token}{{"ok":null}}\n'.encode())
    await request
    pace.take_back.assert_called_once_with(pipes.turn, not ends)
    channel.close()
