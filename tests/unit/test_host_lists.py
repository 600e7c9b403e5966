"""The host lists that people already have. No host in them is ever contacted."""

import json
import subprocess
from pathlib import Path

import pytest

from fleetctl.errors import FleetError
from fleetctl.sources.formats import read_listing, read_listing_file
from tests.driver import require_programs


def save(name, content):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read(content, name="hosts"):
    path = save(name, content)
    return read_listing_file(path)


def brief(host):
    route = (
        "local"
        if host.local
        else host.skipped or ":".join(str(p) for p in (host.routes[0].address, host.routes[0].port) if p)
    )
    return " ".join([f"{host.name}={host.login.user + '@' if host.login.user else ''}{route}", *host.tags])


VAULT = "!vault |\n        $ANSIBLE_VAULT;1.1;AES256\n        6162\n"
READ = {
    "Open MPI": ("a1 slots=4 max_slots=8\na2 slots = 2 # old\na1 slots=4\n", ["a1=a1", "a2=a2"]),
    "Open MPI's port and user": ("a1 port=2200 username=me slots=1\n", ["a1-2200=me@a1:2200"]),
    "a node for each core": ("a1\na1\na2\na2\n", ["a1=a1", "a2=a2"]),
    "pssh": ("a1:2200 me\na2\n10.0.0.3 root\n", ["a1-2200=me@a1:2200", "a2=a2", "10.0.0.3=root@10.0.0.3"]),
    "low ports that are plainly ports": ("a1:22\nssh://a2:4\nme@a3:8\n", ["a1=a1:22", "a2-4=a2:4", "a3-8=me@a3:8"]),
    "IPv6 is no section": ("[2001:db8::4]\n", ["2001-db8-4=2001:db8::4"]),
    "a comment is no header": ("# host, port\nnode\na[1, 3]\n", ["node=node", "a1=a1", "a3=a3"]),
    "CSV": (
        'name,ip,port,user,tags,gpus\nn1,10.0.0.1,2200,me,"eu, big",4\nn2,10.0.0.2,,N/A,NA,8\n',
        ["n1=me@10.0.0.1:2200 eu big", "n2=10.0.0.2 NA"],
    ),
    "a title, semicolons and empty rows": (
        "Our fleet;;\n;;\nHost Name;IP Address;SSH Port\nn1;10.0.0.1;22.0\n;;\n",
        ["n1=10.0.0.1:22"],
    ),
    "TSV in UTF-16": ("host\tuser\r\na1\tme\r\n".encode("utf-16"), ["a1=me@a1"]),
    "one column": ("hostname\na1\na2\n", ["a1=a1", "a2=a2"]),
    "a row for each tag": ("host,tag\na1,eu\na1,big\n", ["a1=a1 eu big"]),
    "two exports joined": ("\ufeffhost,user\na1,me\n\ufeffHost,User\na2,me\n", ["a1=me@a1", "a2=me@a2"]),
    "colours and a code fence": ("```csv\nname,ip\n\x1b[32mn1\x1b[0m,10.0.0.1\n```\n", ["n1=10.0.0.1"]),
    "accents as macOS saves them": ("name,ip\nzoe\u0308-1,10.0.0.1\n", ["zo--1=10.0.0.1"]),
    "INI without sections": ("a1 ansible_host=10.0.0.1\nme ansible_connection=local\n", ["a1=10.0.0.1", "me=local"]),
    "INI from Windows": (b"\xef\xbb\xbf[g]\r\na1\tansible_port=2200 \r\n", ["a1=a1:2200 g"]),
    "the ssh spelling wins": ("[g]\na1 ansible_user=new\n[g:vars]\nansible_ssh_user=old\n", ["a1=old@a1 g"]),
    "another connection": ("[g]\nw ansible_connection=winrm\n", ["w=Ansible reaches it by winrm, and not by SSH g"]),
    "a template that loses": ("[g]\na1 ansible_user=me\n[g:vars]\nansible_user={{ who }}\n", ["a1=me@a1 g"]),
    "a vault that is not needed": (
        f"g:\n  hosts:\n    a1:\n      ansible_password: {VAULT}      x: '{{{{ y }}}}'\n",
        ["a1=a1 g"],
    ),
    "YAML keeps spellings": ("no:\n  hosts:\n    0123:\n    a1:2200:\n", ["0123=0123 no", "a1=a1:2200 no"]),
    "a group called like a provider's field": ('{"instances": {"hosts": ["a1"]}}', ["a1=a1 instances"]),
}


@pytest.mark.parametrize(("content", "expected"), READ.values(), ids=READ.keys())
def test_a_list_is_read(content, expected):
    assert list(map(brief, read(content))) == expected


REFUSED = {
    "MPICH's count": ("a1:2200\na2:4\n", 2, "MPICH"),
    "two hosts on a line": ("gpu1 gpu2\n", 1, "may be a user"),
    "a count": ("a1 4\n", 1, "a number"),
    "/etc/hosts": ("10.0.0.1 gpu1\n10.0.0.2 gpu2\n", 1, "may be a user"),
    "ssh's config": ("Host box\n  User me\n", 1, "ssh's config"),
    "a title": ("Lab machines\na1\n", 1, "title"),
    "a password after the user": ("a1 me FAKE-SECRET\n", 1, "not a host"),
    "a password after colons": ("a1:22:me:FAKE-SECRET\n", 1, "not a host"),
    "CSV without a header": ("a1,me,FAKE-SECRET\n", 1, "not a host"),
    "an unknown key": ("a1 password=FAKE-SECRET\n", 1, "`password=`"),
    "too many hosts in all": ("a[1-6000]\nb[1-6000]\n", 2, "10,000"),
    "a header or a pssh line": ("server\troot\na1\troot\n", 1, "may be a header"),
    "columns lined up with spaces": ("Box  Login\na1  me\n", 1, "header"),
    "a header or a host": ("a1\nhost\na2\n", 2, "header"),
    "a column that may be the address": ("name,Mgmt IP\nn1,10.0.0.1\n", 1, "mgmt_ip"),
    "a row without an address": ("name,ip\nn1,\n", 2, "no address"),
    "a total": ("host,gpus\na1,4\nTotal,4\n", 3, "total"),
    "an address made a number": ("name,ip\nn1,192168100101\n", 2, "is a number"),
    "two ports": ("host,port\na1:2200,22\n", 2, "two different ports"),
    "a short row": ("host,password,port\na1,FAKE-SECRET\n", 2, "2 cells"),
    "a template": ("[g]\na1 ansible_host='{{ ip }}'\n", 2, "template"),
    "a template in YAML": ("g:\n  hosts:\n    a1:\n      ansible_user: '{{ u }}'\n", 4, "template"),
    "a vault": (f"g:\n  hosts:\n    a1:\n      ansible_user: {VAULT}", 4, "Vault"),
    "an encrypted file": ("$ANSIBLE_VAULT;1.1;AES256\n6162\n", 1, "encrypted"),
    "a password with a space": ("[g]\na1 ansible_password=my FAKE-SECRET\n", 2, "key=value"),
    "a password that is a tag": ("g:\n  vars:\n    ansible_password: !FAKE-SECRET\n", 3, "tag"),
    "INI within YAML": ("g:\n  hosts:\n    a1: ansible_password=FAKE-SECRET\n", 3, "mapping"),
    "a variable in capitals": ("[g]\na1 ANSIBLE_USER=me\n", 2, "would ignore"),
    "a variable as a host": ("g:\n  hosts:\n    a1:\n    ansible_user:\n", 4, "where a host should"),
    "hosts without their key": ("g:\n  a1:\n", 2, "hosts, vars and children"),
    "a plugin": ("plugin: amazon.aws.aws_ec2\n", 1, "plugins"),
    "a mistyped group": ("[gpu]\na1\n[gpus:vars]\nansible_user=me\n", 3, "no group `gpus`"),
    "a cycle": ("[a:children]\na\n", 2, "own children"),
    "a backward range": ("[g]\na[5:1]\n", 2, "backwards"),
    "a huge range": ("[g]\na[0:999999999]\n", 2, "10,000"),
    "ranges that multiply": ("[g]\na[0:999][0:999]\n", 2, "10,000"),
    "a proxy command": ("[g]\na1 ansible_ssh_common_args='-o ProxyCommand=FAKE-SECRET'\n", 2, "ProxyCommand"),
}


@pytest.mark.parametrize(("content", "line", "cause"), REFUSED.values(), ids=REFUSED.keys())
def test_a_doubtful_list_is_refused_at_its_line(content, line, cause):
    with pytest.raises(FleetError) as caught:
        read(content)
    error = caught.value
    assert error.code == "source" and error.fix and "FAKE-SECRET" not in str(error)
    assert cause in error.message.partition(f"/hosts:{line}: ")[2]


def test_an_empty_ansible_listing_is_no_empty_fleet():
    with pytest.raises(FleetError, match="names no hosts"):
        read('{"_meta": {"hostvars": {}}, "all": {"children": ["ungrouped"]}}')


@pytest.mark.parametrize(
    "arguments", ["-J me@gate", "-o ProxyJump=me@gate", '-o ProxyCommand="ssh -W %h:%p -q me@gate"']
)
def test_ansibles_jump_host_and_key(arguments):
    (host,) = read(f"a1 ansible_private_key_file=keys/a\n[all:vars]\nansible_ssh_common_args='{arguments}'\n")
    assert (host.login.jump, host.login.key) == ("me@gate", str(Path("keys/a").absolute()))


def test_an_encrypted_vars_file_is_refused_only_if_it_applies():
    save("group_vars/db.yml", "$ANSIBLE_VAULT;1.1;AES256\n6162\n")
    assert len(read("[gpu]\na1\n")) == 1
    with pytest.raises(FleetError, match=r"db\.yml:1: this file is encrypted"):
        read("[db]\na1\n")


def test_the_command_shows_groups_as_tags(ctl):
    save("hosts.ini", "[gpu]\na[1:2] ansible_user=me\n")
    ctl.write(sources=[{"type": "file", "path": "hosts.ini"}])
    assert [(h["name"], h["user"], h["tags"]) for h in ctl.json("hosts")["hosts"]] == [
        ("a1", "me", ["gpu"]),
        ("a2", "me", ["gpu"]),
    ]


INI = """\
; the lab
solo:2201
here ansible_connection=local
[gpu]  # new cards
gpu[08:11] note="two words"
rack-[a:e:2]-[0:4:4]:2202
[2001:db8::4]:2203
big ansible_host=203.0.113.7 ansible_user="root" ansible_private_key_file=/keys/big # the big one
[eu]
gpu09 ansible_port=2204
gpu10:2299
old[:1] ansible_ssh_host=203.0.113.8 ansible_ssh_port=2205
[zone]
gpu[10:11]
[lab:children]
gpu
[site:children]
lab
eu
[site:vars]
ansible_user=site
ansible_port=2206 # a comment
[gpu:vars]
ansible_user = 'gpu'
[eu:vars]
ansible_port=2207
ansible_group_priority=5
[lab:vars]
ansible_port=2208
[zone:vars]
ansible_port=2209
[all:vars]
ansible_user=everyone
"""
YAML = """\
all:
  vars: {ansible_user: everyone, ansible_port: 2200}
  hosts:
    solo:
  children:
    site:
      vars: &site {ansible_user: site}
      children:
        gpu:
          vars: {ansible_port: "2201"}
          hosts:
            gpu[08:11]:
            big: {ansible_host: 203.0.113.7, ansible_ssh_private_key_file: /keys/big, ansible_user: !unsafe root}
        eu:
          vars: {<<: *site, ansible_port: 2202}
          hosts:
            gpu09:
            rack-[x:z]:2203:
zone:
  hosts: gpu10
  vars: {ansible_user: zone}
"""
BESIDE = {
    "group_vars/all.yml": "ansible_port: 2301\n",
    "group_vars/gpu/10-first.yml": "ansible_user: first\nansible_port: 2302\n",
    "group_vars/gpu/20-second": "ansible_user: second\n",
    "group_vars/gpu/notes.md": "ansible_user: never\n",
    "group_vars/eu.json": '{"ansible_user": "json"}',
    "host_vars/big.yaml": "ansible_host: 203.0.113.9\n",
    "host_vars/solo.yml": "# nothing\n",
}


def as_ansible_reads(listed):
    groups = {name: group for name, group in listed.items() if name != "_meta"}

    def members(group):
        return set(group.get("hosts", ())).union(
            *(members(groups.get(child, {})) for child in group.get("children", ()))
        )

    expected = {}
    for name in members(groups["all"]):
        own = {
            key: value["__ansible_unsafe"] if isinstance(value, dict) else value
            for key, value in listed["_meta"]["hostvars"].get(name, {}).items()
        }
        address, port, user, key = (
            own.get(f"ansible_ssh_{field}", own.get(f"ansible_{field}"))
            for field in ("host", "port", "user", "private_key_file")
        )
        tags = {tag for tag, group in groups.items() if name in members(group)} - {"all", "ungrouped"}
        local = own.get("ansible_connection") == "local"
        expected[name.replace("::", "-").replace(":", "-")] = (
            tags,
            None if local else (address or name, port and int(port), user, key),
        )
    return expected


@pytest.mark.parametrize("beside", [{}, BESIDE], ids=["alone", "with vars folders"])
@pytest.mark.parametrize(("name", "content"), [("hosts.ini", INI), ("hosts.yml", YAML)], ids=["INI", "YAML"])
def test_ansible_reads_the_same_hosts(name, content, beside):
    require_programs("ansible-inventory")
    for path, text in beside.items():
        save(path, text)
    ours = read(content, name)
    command = ["ansible-inventory", "-i", name, "--list"]
    printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout
    expected = as_ansible_reads(json.loads(printed))
    assert len(expected) >= 9
    for hosts in (ours, read_listing(printed, "its output", str(Path.cwd()))):
        assert {
            h.name: (
                set(h.tags),
                None if h.local else (h.routes[0].address, h.routes[0].port, h.login.user, h.login.key),
            )
            for h in hosts
        } == expected
