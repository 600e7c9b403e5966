"""`fleetctl secret`. A value comes from a prompt, stdin or a file, and is never printed."""

import click

from fleetctl.cli.declarations import options

_name = click.argument("name", shell_complete=options.complete_secrets)


def _store_option(default: str | None, purpose: str) -> click.Option:
    return click.Option(["--store"], type=click.Choice(["keyring", "file"]), default=default, help=purpose)


_STORE_HELP = "Where to keep it. Default: the keyring. `file` is a 0600 file, for servers and cron."


@click.group()
@options.inventory_option
def secret() -> None:
    """Store the secrets that workers need."""


@secret.command("set", params=[_store_option("keyring", _STORE_HELP)], context_settings={"allow_extra_args": True})
@_name
@options.dry_run_option
@options.inventory_option
def set_(name: str, store: str, dry_run: bool) -> None:
    """Store one secret. Its value is asked for, or read from stdin."""
    from fleetctl.cli.actions import secrets

    secrets.set_one(name, store, dry_run, extra_arguments=bool(click.get_current_context().args))


@secret.command("import", params=[_store_option("keyring", _STORE_HELP)])
@click.argument("file", type=click.Path(allow_dash=True))
@options.dry_run_option
@options.inventory_option
def import_(file: str, store: str, dry_run: bool) -> None:
    """Store every NAME=value of a .env file."""
    from fleetctl.cli.actions import secrets

    secrets.import_file(file, store, dry_run)


@secret.command(params=[_store_option(None, "Only from this store. Default: from both.")])
@_name
@options.dry_run_option
@options.inventory_option
def rm(name: str, store: str | None, dry_run: bool) -> None:
    """Remove a secret. Running workers keep its value."""
    from fleetctl.cli.actions import secrets

    secrets.remove(name, store, dry_run)


@secret.command("list")
@options.inventory_option
@options.json_option
def list_() -> None:
    """Show the names of the secrets, and where each is found."""
    from fleetctl.cli.actions import secrets

    secrets.list_all()
