"""Imports fleetctl once, and forks a process for each command. `tests/forking/__init__.py` is the other side.

It runs as a script, with the file descriptor of a socket. Each message on that socket carries four file descriptors:
a socket for one command, and that command's stdin, stdout and stderr.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import pkgutil
import socket
import sys
import threading

from fleetctl.cli import actions, main
from fleetctl.transport import bootstrap


def load():
    for module in pkgutil.iter_modules(actions.__path__):
        importlib.import_module(f"{actions.__name__}.{module.name}")
    for name in ("fleetctl.transport.asyncssh_backend", "httpx", "keyring", "rich.live"):
        importlib.import_module(name)
    bootstrap.loader("", 0)
    bootstrap.payload()
    gc.freeze()


def become_command(request, streams):
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]


def reap(options):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            pass


def serve(control):
    """Returns only in a child, which is then ready to run its command."""
    while descriptors := socket.recv_fds(control, 1, 4)[1]:
        if os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            reap(os.WNOHANG)
            continue
        # This process waits for the command, so that the server is free for the next one.
        control.close()
        caller, *streams = descriptors
        with socket.socket(fileno=caller) as line, line.makefile("rw") as talk:
            request = json.loads(talk.readline())
            if not (pid := os.fork()):
                become_command(request, streams)
                return
            for stream in streams:
                os.close(stream)
            try:
                print(pid, file=talk, flush=True)
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), file=talk, flush=True)
            finally:
                os._exit(0)
    reap(0)
    sys.exit()


def run_command():
    """Ends as Python does, but does not take the modules apart, which would cost a third of a command's time."""
    try:
        main()
    except SystemExit as end:
        if not isinstance(end.code, int):
            raise
        status = end.code
    threading._shutdown()
    atexit._run_exitfuncs()
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        sys.exit(status)  # Python reports that in its own way.
    os._exit(status)


if __name__ == "__main__":
    load()
    serve(socket.socket(fileno=int(sys.argv[1])))
    run_command()
