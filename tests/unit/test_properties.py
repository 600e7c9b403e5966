"""Properties of the parsers that we wrote. The examples are seeded."""

import contextlib
import json
import os
import subprocess

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fleetctl import FleetError
from fleetctl.agent import smi
from fleetctl.agent.mask import MASK, Masker
from fleetctl.inventory.gpu_names import covers, identify
from fleetctl.inventory.hosts import expand, is_address, parse_hosts, safe_name
from fleetctl.inventory.template import fill_command
from fleetctl.inventory.values import parse_duration_s, parse_size_mib
from fleetctl.model import Route
from fleetctl.plan.tasks import shard_range
from fleetctl.text import plain
from fleetctl.transport.frames import Frames

users = st.from_regex(r"[a-z_][a-z0-9._-]{0,8}", fullmatch=True)
addresses = st.one_of(st.from_regex(r"[a-z][a-z0-9.-]{0,12}", fullmatch=True), st.ip_addresses().map(str))


def cut(data, points):
    edges = sorted({0, len(data), *(point % (len(data) + 1) for point in points)})
    return [data[start:end] for start, end in zip(edges, edges[1:], strict=False)]  # noqa: RUF007


@given(users, addresses, st.integers(1, 65535))
def test_every_spelling_of_a_host_means_the_same(user, address, port):
    bracketed = f"[{address}]" if ":" in address else address
    spellings = [
        f"{user}@{bracketed}:{port}",
        f"ssh://{user}@{bracketed}:{port}/",
        f"ssh -p {port} {user}@{address} -L 8080:localhost:8080",
        f"ssh {address} -Al{user} -o 'Port {port}'",
    ]
    (host,) = {host for text in spellings for host in parse_hosts(text, ".")}
    assert (host.login.user, host.routes) == (user, (Route(address, port),))


@given(st.text(alphabet=st.sampled_from("ab19:@[]-., '\"%/\t$é") | st.characters(), max_size=20), st.booleans())
def test_any_text_is_a_harmless_host_or_a_clear_error(text, as_command):
    with contextlib.suppress(FleetError):
        for host in parse_hosts("ssh " * as_command + text, "."):
            assert host.name == safe_name(host.name) != ""
            assert all(is_address(route.address) and route.address[0] != "-" for route in host.routes)


@given(st.integers(0, 500), st.integers(0, 50), st.integers(1, 4))
def test_a_range_has_both_ends_and_its_padding(first, more, width):
    names = expand(f"n[{first:0{width}}-{first + more:0{width}}]")
    assert names == [f"n{number:0{width}}" for number in range(first, first + more + 1)]


@given(st.integers(0, 10**6), st.sampled_from(["", " "]), st.sampled_from([str.lower, str.upper, str]))
def test_sizes_in_any_case_and_spacing(number, gap, case):
    for units, factor in ((["", "M", "MB", "MiB"], 1), (["G", "GB", "GiB"], 1024)):
        assert {parse_size_mib(case(f"{number}{gap}{unit}")) for unit in units} == {number * factor}


@given(st.text(alphabet=st.sampled_from("019., gmhsib-e") | st.characters(), max_size=12))
def test_any_text_is_an_amount_or_none(text):
    for parse in (parse_size_mib, parse_duration_s):
        amount = parse(text)
        assert amount is None or amount >= 0
        assert parse(f" {text} ") == amount
        assert [parse(f"-{text}"), parse(f"{text}?"), parse(f"x{text}")] == [None] * 3


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 99), st.sampled_from(["", " "]))
def test_the_parts_of_a_duration_add_up(hours, minutes, seconds, gap):
    assert parse_duration_s(f"{hours}h{gap}{minutes}m{gap}{seconds}s") == hours * 3600 + minutes * 60 + seconds
    assert (parse_duration_s(f"{seconds}"), parse_duration_s(f"{minutes}.5{gap}m")) == (seconds, minutes * 60 + 30)


MODELS = ["L4", "L40", "L40S", "A10", "A10G", "A40", "RTX A4000", "T4", "T400", "H20", "H200", "GH200", "RTX 3090", "RTX 3090 Ti", "RTX 4090", "RTX 4090 D"]  # fmt: skip


@given(
    st.sampled_from(MODELS),
    st.sampled_from(MODELS),
    st.sampled_from(["", "NVIDIA ", "nvidia GeForce ", "Tesla "]),
    st.sampled_from(["", " ", "-", "_", "  "]),
    st.sampled_from([str.lower, str.upper]),
)
def test_a_gpu_name_matches_itself_however_it_is_typed_and_nothing_else(key, card, vendor, gap, case):
    assert covers(case(vendor + key.replace(" ", gap)), f"NVIDIA {card}") is (key == card)


@given(st.text(max_size=30))
def test_any_text_is_a_gpu_name_that_covers_itself(name):
    assert covers(name, name) and identify(name).base.isascii()


readings = st.one_of(
    st.integers(0, 200_000),
    st.sampled_from(["[N/A]", "[Not Supported]", "[Unknown Error]", "[Insufficient Permissions]"]),
)


@given(
    st.lists(st.one_of(st.none(), st.tuples(readings, readings, readings, readings)), max_size=9),
    st.text("ab ,:\n", max_size=30),
)
def test_nvidia_smi_rows_are_never_renumbered_and_unknown_is_never_zero(cards, noise):
    lost = "Unable to determine the device handle for GPU0000:41:00.0: Unknown Error"
    rows = [
        f"{n}, GPU-{n}, {', '.join(map(str, card))}, 50, Default, [N/A], 1, 2, 3, 0x0, X, Y" if card else lost
        for n, card in enumerate(cards)
    ]
    parsed = smi.parse_gpus("\n".join([noise, *rows]))
    assert [card["index"] for card in parsed] == list(range(len(cards)))
    for card, found in zip(cards, parsed, strict=True):
        expected = card and [value if isinstance(value, int) else None for value in card]
        assert (
            ("fault" in found)
            if card is None
            else [found[key] for key in ("total_mib", "used_mib", "free_mib", "util")] == expected
        )


@given(st.lists(st.tuples(st.binary(max_size=30), st.text(max_size=20)), max_size=5), st.lists(st.integers(0)))
def test_frames_come_out_of_any_noise_cut_anywhere(parts, points):
    stream = b"".join(noise + b"TOKEN-1234" + json.dumps({"ok": [text]}).encode() + b"\n" for noise, text in parts)
    frames = Frames("TOKEN-1234")
    assert [frame for chunk in cut(stream, points) for frame in frames.feed(chunk)] == [
        ("ok", [plain(text)]) for _, text in parts
    ]


@given(st.text())
def test_cleaned_text_has_no_control_character(text):
    assert not [
        character
        for character in plain(text)
        if character != "\t" and (character < " " or "\x7f" <= character <= "\x9f")
    ]


@given(
    st.lists(st.text("ab\n", min_size=1, max_size=6), min_size=1, max_size=3),
    st.text("abc\n", max_size=40),
    st.lists(st.integers(0)),
)
def test_masking_is_the_same_wherever_the_chunks_break(secrets, printed, points):
    masker, data = Masker(secrets), printed.encode()
    output = b"".join(map(masker.feed, cut(data, points))) + masker.feed(b"", final=True)
    assert output == Masker(secrets).feed(data, final=True)
    assert not any(secret.encode() in output for secret in secrets)
    assert output.count(b"c") == data.count(b"c") and (MASK in output) is any(secret in printed for secret in secrets)


CONTEXTS = {
    "{v}": "{}",
    "'{v}'": "{}",
    '"{v}"': "{}",
    "a={v},b": "a={},b",
    '"it\'s $NOTHING{v}"': "it's {}",
    "'say \"{v}'\\'{v}": "say \"{0}'{0}",
    '"$(printf %s. {v})"': "{}.",
    '"$(printf %s. "{v}")"': "{}.",
    '"`printf %s. {v}`"': "{}.",
    '"$(cat <<END\nit\'s {v}.\nEND\n)"': "it's {}.",
}


@settings(max_examples=150)
@given(
    st.text(st.sampled_from("'\"\\$`!*?~#&|;<>(){}[] \t\n=-%aEND") | st.characters(codec="utf-8"), max_size=12),
    st.sampled_from(["bash", "sh"]),
)
def test_any_value_comes_back_from_a_real_shell_unchanged(value, shell):
    assume("\0" not in value)
    script = fill_command("# don't {v}\nprintf '%s\\0' " + " ".join(CONTEXTS), {"v": value})
    printed = subprocess.run([shell, "-c", script], capture_output=True, check=True).stdout
    assert os.fsdecode(printed).split("\0")[:-1] == [wanted.format(value) for wanted in CONTEXTS.values()]


@given(st.integers(1, 10**9), st.integers(1, 200))
def test_shards_have_no_gap_or_overlap_and_differ_by_at_most_one(total, shards):
    parts = [shard_range(total, shards, number) for number in range(shards)]
    sizes = [end - start for start, end in parts]
    assert [start for start, _ in parts] == [0, *(end for _, end in parts[:-1])] and parts[-1][1] == total
    assert sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1
