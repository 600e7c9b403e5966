"""Vast's API, in place of httpx's transport, and the ways in which it fails. All above the transport is the product."""

import asyncio
import contextlib
import contextvars
import functools
import json
import os
from dataclasses import dataclass
from unittest import mock

import httpx

from fleetctl.providers import rate_limits
from tests.sim.clock import Time
from tests.sim.controller import CONTROLLER
from tests.sim.observer import SECRET

URL = "https://vast.invalid"
_ERRORS = ("error in a 200", "429", "500", "no connection", "lost")
_LISTING_FAULTS = ("stale", "stale", "empty", "empty", "partial", "partial", "short", *_ERRORS)
_AFTER_THE_EFFECT = ("lost", "500", "garbled")
_LATE_S = (0, 0, 2, 8, 30, 200)


@dataclass
class Listed:
    """A listing that a command was given."""

    as_of: float
    rows: dict
    """By id."""


class Vast(httpx.AsyncBaseTransport):
    def __init__(self, world, chance):
        self._world, self._chance = world, chance
        self._unreliability = chance.choice((0, 0.05, 0.15))
        self._history, self._spell = [], []
        self.acts_until = 0
        """When the last call that has been taken will have had its effect."""

    @contextlib.contextmanager
    def serving(self):
        with (
            mock.patch.object(httpx, "AsyncClient", functools.partial(httpx.AsyncClient, transport=self)),
            mock.patch.object(rate_limits, "time", Time),
            mock.patch.dict(os.environ, VAST_API_KEY=SECRET),
        ):
            yield

    def changed(self):
        rows = {rental.id: rental.row() for rental in self._world.rentals.values() if rental.state != "destroyed"}
        self._history.append(Listed(self._world.observer.moment(), rows))

    def begin_a_spell(self, fault=None):
        """The next few listings all have one fault."""
        self._spell = [fault or self._chance.choice(_LISTING_FAULTS)] * self._chance.choice((1, 1, 2, 3, 5))

    async def handle_async_request(self, request):
        controller, world = CONTROLLER.get(), self._world
        assert request.headers["Authorization"] == f"Bearer {SECRET}"
        call = None if request.method == "GET" else world.observer.call_begins(controller, *_meaning(request))
        if controller.trap:
            controller.trap(controller)
        await asyncio.sleep(world.timing.choice((0.05, 0.3)))
        if controller.killed:
            raise httpx.ConnectError("the controller has been killed")
        fault, document = self._take(call) if call else self._list(controller.order)
        await asyncio.sleep(world.timing.choice((0.05, 0.05, 1, 4)))
        return await self._reply(fault, document)

    def _list(self, order):
        world, chance = self._world, self._chance
        if not self._spell and chance.random() < self._unreliability:
            self.begin_a_spell()
        fault = self._spell.pop() if self._spell and not world.calm else None
        world.observer.seen["bad listings"] += bool(fault)
        listed = Listed(world.observer.moment(), dict(self._history[-1].rows))
        if fault == "stale":
            as_of = listed.as_of - chance.choice((10, 60, 300))
            listed = Listed(as_of, next((old.rows for old in self._history[::-1] if old.as_of < as_of), {}))
        total = len(listed.rows)
        if fault == "empty":
            listed.rows.clear()
        elif fault in ("partial", "short") and total:
            del listed.rows[chance.choice(list(listed.rows))]
        # Only the total of a short listing gives it away.
        document = {"success": True, "instances": list(listed.rows.values()), "next_token": None}
        document["total_instances"] = total if fault == "short" else len(listed.rows)
        shown = [(number, row["ssh_host"], row["actual_status"]) for number, row in listed.rows.items()]
        world.note(f"{order.command} asks for a listing: {fault or 'good'} {shown}")
        if fault not in (*_ERRORS, "short"):
            world.observer.listings[order].append(listed)
        return fault, document

    def _take(self, call):
        world, chance = self._world, self._chance
        world.observer.call_arrives(call)
        draw, fault = 1 if world.calm else chance.random(), None
        if draw < 0.3:
            fault = chance.choice((*_ERRORS, "429"))
        elif call.rental.state == "destroyed":
            fault = "404"
        else:
            fault = chance.choice(_AFTER_THE_EFFECT) if draw < 0.5 else None
            call.accepted, late_s = not fault, 0 if world.calm else chance.choice(_LATE_S)
            self.acts_until = max(self.acts_until, world.loop.now + late_s)
            world.loop.call_later(late_s, self._act, call, context=contextvars.Context())
        world.note(
            f"{call} arrives: {fault or 'accepted'}, {'and has no' if draw < 0.3 else 'and will have its'} effect"
        )
        world.observer.seen[f"calls {fault or 'accepted'}"] += 1
        if not world.calm and chance.random() < 0.25:
            self.begin_a_spell()
        return fault, {"success": True}

    def _act(self, call):
        state = {"stop": "stopped", "destroy": "destroyed"}[call.action]
        if call.rental.state not in (state, "destroyed"):
            self._world.observer.provider_acts(call)
            self._world.end(call.rental, state)

    async def _reply(self, fault, document):
        match fault:
            case "no connection":
                raise httpx.ConnectError("no route to the provider")
            case "lost":
                await asyncio.sleep(self._chance.choice((0, 1e6)))
                raise httpx.ReadError("the connection was reset")
            case "error in a 200":
                return httpx.Response(200, json={"success": False, "msg": "try again later"})
            case "garbled":
                return httpx.Response(200, text="<html>One moment</html>")
            case "429":
                return httpx.Response(
                    429, headers=self._chance.choice(({}, {"Retry-After": "3"}, {"Retry-After": "70"}))
                )
            case "500":
                return httpx.Response(self._chance.choice((500, 502, 504)), text="<html>Bad gateway</html>")
            case "404":
                return httpx.Response(404, json={"success": False, "error": "no_such_instance"})
        return httpx.Response(200, json=document)


def _meaning(request):
    """The id of the instance, and what is to be done with it."""
    number = int(request.url.path.removeprefix("/api/v0/instances/").removesuffix("/"))
    assert (request.method, json.loads(request.content)) in (("PUT", {"state": "stopped"}), ("DELETE", {}))
    return number, "stop" if request.method == "PUT" else "destroy"
