"""The commands for getting started: demo, init, doctor, completion and schema."""

import click

from fleetctl.cli.declarations import options
from fleetctl.cli.invocation import Names


@click.command()
@click.option("--shell", is_flag=True, help="Open a shell in which fleetctl's commands go to the simulated fleet.")
def demo(shell: bool) -> int:
    """Tour a simulated fleet on this machine.

    The SSH servers, the agent, the keepers and the worker processes are real, and listen on loopback only. The GPUs
    and the provider are simulated. Your keys and keyring are not touched, and nothing is left running.
    """
    from fleetctl.demo import run

    return run(shell)


@click.command()
@click.option("--hosts", multiple=True, metavar="HOST,...", help="Hosts, in any spelling: gpu1,me@gpu2,node[01-08].")
@click.argument("more_hosts", nargs=-1, metavar="")
@click.option("--vast", is_flag=False, flag_value="*", metavar="[LABEL]", help="Your Vast.ai rentals, by label glob.")
@click.option("--command", metavar="CMD", help="The worker's command, with {worker} where its name goes.")
@click.option("--force", is_flag=True, help="Replace the file if there is one.")
@options.dry_run_option
@options.inventory_option
def init(hosts: Names, more_hosts: Names, vast: str | None, command: str | None, force: bool, dry_run: bool) -> None:
    """Write a commented inventory.yaml to start from."""
    from fleetctl.cli.actions.init import write_inventory

    write_inventory(hosts + more_hosts, vast, command, force, dry_run)


@click.command()
@options.hosts_argument
@options.inventory_option
@options.json_option
def doctor(selectors: Names) -> int:
    """Check the inventory, the secrets and every host."""
    from fleetctl.cli.actions.doctor import run_doctor

    return run_doctor(selectors)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that completes commands and names.

    \b
    bash, in ~/.bashrc:  eval "$(fleetctl completion bash)"
    zsh, in ~/.zshrc:    eval "$(fleetctl completion zsh)"
    fish:                fleetctl completion fish > ~/.config/fish/completions/fleetctl.fish
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    shell_complete(root, {}, "fleetctl", "_FLEETCTL_COMPLETE", f"{shell}_source")


@click.command()
def schema() -> None:
    """Print the inventory's JSON Schema, for editors."""
    from fleetctl.inventory.json_schema import schema_text

    click.echo(schema_text(), nl=False)
