import codecs
import random
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from baton_agent.cli.serve import serve
from baton_agent.errors import BatonError
from baton_agent.service import settings
from baton_agent.service.options import PrintSettings, SettingsFile
from tests.harness import Node

KEYS = ("BATON_LISTEN", "BATON_JOIN", "BATON_TLS_KEY", "CUDA_VISIBLE_DEVICES")
CLEAN = '# a note\nBATON_LISTEN=[::1]:9000\nBATON_TLS_KEY="/etc/clé #1.pem"\n'
MEANT = {"BATON_LISTEN": "[::1]:9000", "BATON_TLS_KEY": "/etc/clé #1.pem"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "baton.conf"


def values(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {key: setting.value for key, setting in settings.read(file, KEYS).items()}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\t# why\n\n  "),
        CLEAN.replace("=", "\u00a0= "),
        CLEAN.replace("BATON", "export BATON").replace('"', "'"),
        CLEAN.replace('"/', "“/").replace('m"', "m”"),
        CLEAN.replace("BATON_LISTEN", "Listen").replace("BATON_TLS_KEY", "--tls-key"),
        CLEAN + "listen = [::1]:9000\n",
        "# café\n".encode("latin-1") + CLEAN.encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(file, content):
    assert values(file, content) == MEANT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n# x\nBATON_LISTN=1\n", "line 3: there is no setting BATON_LISTN. The nearest is BATON_LISTEN"),
        ("tlskey = a", "line 1: there is no setting tlskey. The nearest is BATON_TLS_KEY"),
        ("listen = a:1\r\nBATON_LISTEN=a:2", "line 2: BATON_LISTEN is set twice. The first is .*line 1"),
        ("listen: a:1", "line 1 is not KEY=VALUE"),
        ('listen = "a:1', "line 1: .*quotation mark"),
        ("BATON_STATE=/data", "line 1: the state folder cannot be set here"),
        (CLEAN.encode("utf-16"), "line 1 is not UTF-8"),
        (CLEAN.encode("utf-16-le"), "line 2 is not UTF-8"),
        (CLEAN.encode("latin-1"), "line 3 is not UTF-8"),
        ("#" * (1 << 21), "too large"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_file_that_cannot_be_understood_is_refused_by_its_line(file, content, message):
    with pytest.raises(BatonError, match=message):
        values(file, content)


def test_no_message_repeats_part_of_an_invite(file):
    chance = random.Random(4)
    invite = "baton1_" + "".join(chance.choices("abcdefgh-_0123456789", k=600))
    for content in (invite, f"{invite}=", f"join={invite[:80]}\n{invite[80:]}", f'join="{invite}', f"jion={invite}"):
        with pytest.raises(BatonError) as refusal:
            values(file, content)
        assert not any(invite[start : start + 12] in str(refusal.value) for start in range(580))


def invoke(command, *arguments, **environment):
    application = typer.Typer(add_completion=False)
    application.command()(command)
    return CliRunner().invoke(application, list(map(str, arguments)), env=environment)


def novel(
    first_flag: str = "default",
    count: Annotated[int, typer.Option(min=1)] = 1,
    guess: bool = True,
    settings_file: SettingsFile = None,
    print_settings: PrintSettings = False,
):
    print(first_flag, count, guess)


@pytest.fixture(autouse=True)
def own_state(monkeypatch, tmp_path):
    monkeypatch.setenv("BATON_STATE", str(tmp_path / "state"))


def test_a_flag_beats_a_variable_which_beats_the_file_for_any_commands_parameters(file):
    file.write_text("first-flag = file\nBATON_COUNT=\nno-guess = yes")
    chosen = {"BATON_SETTINGS": str(file)}
    assert invoke(novel).stdout == "default 1 True\n"
    assert invoke(novel, **chosen, BATON_FIRST_FLAG="").stdout == "file 1 False\n"
    chosen |= {"BATON_FIRST_FLAG": "variable", "BATON_COUNT": "3", "BATON_GUESS": "on"}
    assert invoke(novel, **chosen).stdout == "variable 3 True\n"
    assert invoke(novel, "--first-flag", "flag", "--no-guess", **chosen).stdout == "flag 3 False\n"


def test_a_slip_in_a_variable_is_an_error_and_another_programs_variable_is_only_named():
    for slip in ("BATON_LISTN", "BATON_MODLE", "BATON_TLSCERT", "baton_memory", "BATON_STAET"):
        result = invoke(serve, **{slip: "1"})
        assert (result.exit_code, f"sets {slip}, which is no setting. Did you mean" in result.stderr) == (2, True)
    others = {"BATON_API_KEY": "secret", "BATON_KEY": "secret", "BATON_PORT": "1", "BATON_URL": "1"}
    result = invoke(serve, "--slices", 2, **others)
    assert "no such settings: BATON_API_KEY, BATON_KEY, BATON_PORT, BATON_URL.\nError: --slices" in result.stderr


@pytest.mark.parametrize(
    "line",
    ["slices=0", "speculation=maybe", "listen=8000", "name=a b", "memory=8", "join=baton1_x", "mesh=:", "tls-key=/no"],
)
def test_a_wrong_value_names_its_line_and_stops_the_unit_from_restarting(file, line):
    file.write_text(f"\n{line}\n")
    result = invoke(serve, "--settings", file)
    assert result.exit_code == 2
    assert result.stderr.splitlines()[-1].startswith(f"Error: {settings.key_for(line.split('=')[0])} ({file}, line 2)")
    assert "baton1_x" not in result.stderr


def test_the_blank_file_sets_nothing_and_offers_every_flag_of_serve(file):
    blank = invoke(serve, "--print-settings").stdout
    assert settings.parse(blank, "blank", ()) == {}
    offered = {line[1:].split("=")[0] for line in blank.splitlines() if line.startswith(("#BATON", "#CUDA"))}
    flags = set(serve.__annotations__) - {"return", "command", "settings_file", "print_settings"}
    assert offered == {*map(settings.key_for, flags), "BATON_RELAY", "CUDA_VISIBLE_DEVICES"}
    assert settings.parse(blank.replace("\n#B", "\nB").replace("\n#C", "\nC"), "blank", offered).keys() == offered


def test_a_node_joins_by_its_file_and_starts_again_with_the_spent_invite_still_there(file, tmp_path):
    with Node(tmp_path / "first").running("--name", "first", "--mesh", "127.0.0.1:0") as first:
        invite = first.run("invite").stdout
        file.write_bytes(f"name = second\r\nBATON_JOIN={invite}".encode("utf-8-sig"))
        second = Node(tmp_path / "second", environment={"BATON_SETTINGS": str(file)})
        for _ in range(2):
            with second.running():
                assert {node["name"] for node in second.status()["nodes"]} == {"first", "second"}
                assert invite[10:40] not in second.output
