"""A stand-in for TF Serving, for laptops and tests."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from aiohttp import web

from exporters.serving import grpc_services, rest
from exporters.serving.limits import cannot_listen
from exporters.serving.models import Models

POLL_SECONDS = 0.5
_GRACE_SECONDS = 2


def run(
    models: Models, host: str, rest_port: int, grpc_port: int, announce: Callable[[str, str], None]
) -> None:
    """Serves until a signal comes. `announce` is given both addresses, once they answer."""
    models.poll()
    asyncio.run(_serve(models, host, rest_port, grpc_port, announce))


async def _serve(
    models: Models, host: str, rest_port: int, grpc_port: int, announce: Callable[[str, str], None]
) -> None:
    stop, named = asyncio.Event(), f"[{host}]" if ":" in host else host
    with contextlib.suppress(NotImplementedError):
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        runner = web.AppRunner(
            rest.application(models), access_log=None, shutdown_timeout=_GRACE_SECONDS
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        server = grpc_services.make_server(models)
        try:
            port = rest_port
            await web.TCPSite(runner, host, rest_port).start()
            port = grpc_port
            grpc_port = server.add_insecure_port(f"{named}:{grpc_port}")
        except (OSError, RuntimeError) as error:
            raise cannot_listen(f"{named}:{port}") from error
        server.start()
        stack.callback(lambda: server.stop(_GRACE_SECONDS).wait())
        announce(f"{named}:{runner.addresses[0][1]}", f"{named}:{grpc_port}")
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), POLL_SECONDS)
            await asyncio.to_thread(models.poll)
