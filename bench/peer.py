"""`peer.py FOLDER ps|fill TOOL`: the same work, by a tool that a user might choose instead. It prints what it read.

`ps` counts the workers and reads the GPUs. `fill` goes to four workers a host. All but the script do that in one shell
line, which is their best case: no lock, no record, no supervision, and no look at whether a worker lived. Any
other work is itself the line to run.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

COUNT = "pgrep -fc '^python3 worker.py' || true"
READ = "nvidia-smi --query-gpu=name,memory.used,memory.total --format=csv,noheader,nounits"
START = "cd /srv/app; nohup python3 worker.py --worker-id w$n >w$n.log 2>&1 </dev/null &"

folder, work, tool = sys.argv[1:]
with open(f"{folder}/ports.json") as file:
    ports = json.load(file)
config = f"{folder}/ssh_config"
FILL = f"{READ}; n=$({COUNT}); while [ $n -lt 4 ]; do n=$((n+1)); {START} done"
line = {"ps": f"{COUNT}; {READ}", "fill": FILL}.get(work, work)


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
    return done.stdout + done.stderr


def script():
    """The usual one: twenty threads, and an ssh process for each question and each worker."""

    def one(name):
        said = run("ssh", "-F", config, name, f"{COUNT}; {READ}")
        for number in range(int(said.split()[0]), 4 if work == "fill" else 0):
            run("ssh", "-F", config, name, f"n={number}; {START}")
        return said

    with ThreadPoolExecutor(20) as threads:
        return "".join(threads.map(one, ports))


def floor():
    """Connect with asyncssh, run the line, and nothing else."""
    import asyncio

    import asyncssh

    key, known = asyncssh.read_private_key(f"{folder}/id_ed25519"), asyncssh.read_known_hosts(f"{folder}/known_hosts")
    bare = {"config": None, "agent_path": None, "gss_host": None, "x509_trusted_certs": None}

    async def one(port):
        async with asyncssh.connect(
            "127.0.0.1", port, username="root", client_keys=[key], known_hosts=known, **bare
        ) as host:
            return (await host.run(line, check=True)).stdout

    async def everywhere():
        return "".join(await asyncio.gather(*map(one, ports.values())))

    return asyncio.run(everywhere())


def parallel_ssh():
    from pssh.clients import ParallelSSHClient
    from pssh.config import HostConfig

    hosts = [HostConfig(port=port, user="root", private_key=f"{folder}/id_ed25519") for port in ports.values()]
    client = ParallelSSHClient(["127.0.0.1"] * len(hosts), host_config=hosts, allow_agent=False, pool_size=len(hosts))
    results = client.run_command(line)
    client.join(results)
    return "\n".join(text for result in results for text in result.stdout)


def clustershell():
    return run("clush", "-S", "-f", "128", "-o", f"-F {config}", "-w", ",".join(ports), line)


def pyinfra():
    with open(f"{folder}/hosts.py", "w") as file:
        file.write(f"hosts = {list(ports)}")
    data = [f"--data=ssh_config_file={config}", f"--data=ssh_known_hosts_file={folder}/known_hosts"]
    return run("pyinfra", "-y", "--parallel", "128", *data, f"{folder}/hosts.py", "exec", "--", line)


def ansible():
    settings = json.dumps({"ansible_ssh_use_tty": False, "ansible_ssh_args": f"-F {config}"})
    return run("ansible", "all", "-i", ",".join(ports) + ",", "-f", "50", "-m", "raw", "-a", line, "-e", settings)


print(globals()[tool.replace("-", "_")]())
