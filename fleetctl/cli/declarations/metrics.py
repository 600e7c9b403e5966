"""The command that shows the fleet to Prometheus."""

import re
from typing import Any

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.declarations.options import SELECTORS, Duration
from fleetctl.cli.invocation import Names, current

_ENDPOINT = r"(?:(?:\[(?P<ipv6>[0-9A-Fa-f.]*:[\w:.%]*)\]|(?P<name>[\w.-]+))?:)?(?P<port>\d{1,5})"


class _Endpoint(click.ParamType):  # type: ignore[type-arg]  # Generic only in newer releases of click.
    name = "endpoint"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, int]:
        match = re.fullmatch(_ENDPOINT, value, re.ASCII)
        if not match or int(match["port"]) > 65535:
            self.fail(f"{value!r} is not [ADDRESS:]PORT, such as 9477, 0.0.0.0:9477 or [::1]:9477", param, ctx)
        return match["ipv6"] or match["name"] or "127.0.0.1", int(match["port"])


@click.command(epilog=SELECTORS)
@options.selecting
@click.option(
    "--listen", type=_Endpoint(), metavar="[ADDRESS:]PORT", help="Serve /metrics. The default address is 127.0.0.1."
)
@click.option("--every", type=Duration(), default="10s", show_default=True, help="How often --listen reads the fleet.")
@options.window_option
@options.quiet_option
@options.json_option
def metrics(
    selectors: Names, pool: Names, gpu: Names, listen: tuple[str, int] | None, every: float, quiet: bool
) -> int:
    """Print the fleet's metrics for Prometheus, or serve them."""
    from fleetctl.cli.actions.metrics import print_metrics, serve_metrics

    if listen is None:
        if click.get_current_context().get_parameter_source("every") is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError("--every needs --listen. Add that, or leave out --every.")
        return print_metrics(selectors, pool, gpu, quiet)
    if current().as_json:
        raise click.UsageError("--listen serves Prometheus's format and prints no document. Leave out --json.")
    return serve_metrics(selectors, pool, gpu, listen, every, quiet)
