"""exec, push and pull."""

import os

from tests.driver import codes, pool
from tests.lab import until


def test_exec_folds_equal_outputs_and_a_failing_host_sets_the_status(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002", "nc-003"])
    ctl.write(*hosts, encode=pool(env={"BUCKET": "b", "ID": "{worker}"}, activate="A=1", hosts=["nc-001"]))
    for host in hosts[:2]:
        host.path("/root/version").write_text("\x1b[2Jv1\n")
    shown = ctl("exec", "--", "cat version", status=1).stdout
    assert shown == "── nc-001, nc-002 (2)\nv1\n\n── nc-003: exit 1\ncat: version: No such file or directory\n"
    assert (
        ctl("exec", "nc-001", "--", "printf", "%s\\n", "a b", "$(c);", "--json").stdout
        == "── nc-001\na b\n$(c);\n--json\n"
    )
    assert ctl("exec", "--pool", "encode", "--", "echo $PWD $BUCKET $A").stdout == "── nc-001\n/srv/app b 1\n"
    ctl("exec", "--dry-run", "--", "touch ran")
    ctl("exec", "nc-001", "touch", "ran", status=2)
    assert not hosts[0].path("/root/ran").exists()


def test_exec_ends_with_its_command_its_timeout_or_its_controller(lab, ctl):
    host = lab.add()
    ctl.write(host)

    def sleepers():
        return [process.argv[1] for process in host.processes() if process.argv[0] == "sleep" and process.pid != 1]

    assert "done" in ctl("exec", "--", "sleep 1001 & echo done").stdout
    assert "killed after 1 s" in ctl("exec", "--timeout", "1", "--", "sleep 1002; true", status=1).stderr
    assert "only the last MiB" in ctl("exec", "--", "yes $(printf %099d 0) | head -c 3000000").stdout
    running = ctl.start("exec", "--", "sleep 1003; true")
    until(lambda: "1003" in sleepers())
    running.kill()
    until(lambda: sleepers() == ["1001"])


def test_push_puts_files_where_cp_would_and_sends_only_what_differs(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002"])
    ctl.write(*hosts)
    (ctl.folder / "conf").mkdir()
    (ctl.folder / "conf/a").write_text("1")
    (ctl.folder / "conf/a").chmod(0o600)
    for local, remote, lands in [
        ("conf/a", "/srv/app", "/srv/app/a"),
        ("conf/a", "renamed", "/root/renamed"),
        ("conf/a", "~/new/", "/root/new/a"),
        ("conf", "/srv/etc", "/srv/etc/a"),
        ("conf", "/srv/", "/srv/conf/a"),
    ]:
        ctl("push", local, remote, "nc-001")
        assert (hosts[0].path(lands).read_text(), hosts[0].path(lands).stat().st_mode & 0o777) == ("1", 0o600)
    assert {r["host"]: r["files"] for r in ctl.json("push", "conf", "/srv/")["results"]} == {
        "nc-001": [],
        "nc-002": ["a"],
    }
    assert codes(ctl.json("push", "conf", "/proc/x", "nc-001", status=1)) == [("nc-001", "not_writable")]
    ctl("push", "nothing", "/srv", status=2)


def test_push_takes_a_name_that_is_not_utf_8(lab, ctl):
    host = lab.add()
    ctl.write(host)
    name = os.fsdecode(b"caf\xe9")
    (ctl.folder / "conf").mkdir()
    (ctl.folder / "conf" / name).write_text("1")
    assert ctl.json("push", "conf", "/srv/conf")["results"][0]["files"] == ["caf?"]
    assert host.path(f"/srv/conf/{name}").read_text() == "1"


def test_pull_gives_each_host_a_folder(lab, ctl):
    hosts = lab.add_many(["nc-001", "nc-002", "nc-003"])
    ctl.write(*hosts)
    blob = os.urandom(700_000)
    for host in hosts[:2]:
        host.run(
            "mkdir -p /srv/out/deep; cd /srv/out; hostname >who.txt; touch empty $'odd\\n\\377.txt'"
            "; ln -s / root; mkfifo pipe"
        )
        host.path("/srv/out/deep/blob").write_bytes(blob)
        host.run("find /srv/out -type f -exec touch -d yesterday {} +")
    assert sorted(ctl.json("pull", "/srv/out", "got")["notes"]) == [
        "nc-001, nc-002: Left out pipes, sockets and devices: out/pipe.",
        "nc-001, nc-002: Links to folders are not followed: out/root. To copy one, pull it by its own name.",
        "nc-003: There is no /srv/out.",
    ]
    assert codes(ctl.json("pull", "/srv/out", "got", "nc-003", status=1)) == [("nc-003", "no_file")]
    got = ctl.folder / "got"
    assert sorted(str(path.relative_to(got / "nc-002")) for path in (got / "nc-002").rglob("*") if path.is_file()) == [
        "out/deep/blob",
        "out/empty",
        "out/odd%0A%FF.txt",
        "out/who.txt",
    ]
    assert ((got / "nc-001/out/deep/blob").read_bytes(), (got / "nc-002/out/who.txt").read_text()) == (blob, "nc-002\n")
    assert ctl.json("pull", "/srv/out", "got", "nc-001")["results"][0]["files"] == []
    assert ctl.json("pull", "/srv/out/w*.txt", "got", "nc-001")["results"][0]["files"] == ["who.txt"]


def test_pull_updates_a_file_and_never_overwrites_it_with_another(lab, ctl):
    host = lab.add()
    ctl.write(host)
    got = ctl.folder / "got/nc-048"

    def pull(script, remote="runs/*/m.txt"):
        host.run(f"cd; {script}")
        notes = ctl.json("pull", remote, "got")["notes"]
        return {str(path.relative_to(got)): path.read_text() for path in got.rglob("*") if path.is_file()}, notes

    assert pull("mkdir -p runs/{a,b}; printf a >runs/a/m.txt; touch -d @9 runs/a/m.txt") == ({"m.txt": "a"}, [])
    # The second file has the size and the time of the first.
    assert pull("rm runs/a/m.txt; printf b >runs/b/m.txt; touch -d @9 runs/b/m.txt") == (
        {"m.txt": "a", "b/m.txt": "b"},
        ["nc-048: Other files have the usual names here, so /root/runs/b/m.txt is b/m.txt."],
    )
    assert pull("printf b2 >runs/b/m.txt")[0] == {"m.txt": "a", "b/m.txt": "b2"}
    assert pull("printf a2 >runs/a/m.txt; ln -s runs/a last", "last/m.txt") == ({"m.txt": "a2", "b/m.txt": "b2"}, [])
    (got / "a").mkdir()
    (got / "a/m.txt").write_text("mine")
    assert pull("true") == (
        {"m.txt": "a2", "a/m.txt": "a2", "a/m.txt.~1~": "mine", "b/m.txt": "b2"},
        ["nc-048: Files that were here already, and differ, are kept as a/m.txt.~1~."],
    )
    # These two names are written alike here, and `b` is a folder here.
    files, _ = pull("mkdir odd; printf 1 >$'odd/x\\n'; printf 2 >odd/x%0A; printf 3 >odd/b", "odd/*")
    assert (files["x%0A"], files["odd/x%0A"], files["odd/b"]) == ("1", "2", "3")


def test_pull_keeps_modes_and_does_not_take_a_locked_folder_for_a_missing_one(lab, ctl):
    host = lab.add()
    ctl.write(host)
    host.run("mkdir /root/out; cd /root/out; for m in 600 400 700 644; do echo >$m; chmod $m $m; touch -d @9 $m; done")
    host.run("ln -s gone /root/out/link")
    assert "links that lead nowhere: out/link" in ctl("pull", "out", "got").stdout
    pulled = ctl.folder / "got/nc-048/out"
    modes = {path.name: f"{path.stat().st_mode & 0o777:o}" for path in pulled.iterdir()}
    assert modes == {mode: mode for mode in ("600", "400", "700", "644")}
    host.run("chmod 600 /root/out/644; chmod 700 /root/out")
    assert ctl.json("pull", "out", "got")["results"][0]["files"] == []
    assert (pulled / "644").stat().st_mode & 0o777 == 0o600
    ctl.write(host, ssh={"user": "dev"})
    assert "Permission denied" in ctl("pull", "/root/out/600", "got", status=1).stderr


def test_push_leaves_private_files_out_of_a_folder_and_sends_what_is_named(lab, ctl):
    host = lab.add()
    for name in ("key", "other-key"):
        (ctl.folder / name).write_bytes(lab.key.read_bytes())
    (ctl.folder.parent / "config").write_text(f"IdentityFile {ctl.folder}/other-key\n")
    ctl.write(host, ssh={"key": "key", "config": "../config"})
    (ctl.folder / "data").mkdir()
    for name, text in {".env": "A=1", ".gitignore": "data/", "a.py": "", "data/x": "", "data/.env": ""}.items():
        (ctl.folder / name).write_text(text)
    assert "Left out as private: .env, inventory.yaml, key, other-key." in ctl("push", ".", "/srv/to").stdout
    assert sorted(os.listdir(host.path("/srv/to"))) == [".gitignore", "a.py"]
    assert ctl.json("push", "data", "/srv/to/")["results"][0]["files"] == ["x"]
    assert ctl.json("push", ".env", "/srv/to/")["results"][0]["files"] == [".env"]
