"""Each test has this machine's system folders under an overlay of its own, so real users and files can be made."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from baton_agent.service import setup
from baton_agent.service.options import WRONG_SETTING_STATUS

UNIT = Path(setup.__file__).with_name("baton.service")

OVERLAYS = """
set -e
mount -t tmpfs tmpfs /run
for folder in /etc /usr/bin /var/lib /var/log; do
    mkdir -p /run/upper$folder /run/work$folder
    mount -t overlay overlay -o lowerdir=$folder,upperdir=/run/upper$folder,workdir=/run/work$folder $folder
done
rm -rf /etc/baton /etc/systemd/system/baton.service /usr/bin/baton /var/lib/baton
mkdir -p "/run/a prefix/bin" -m 755
mkdir -m 700 /run/private
printf '#!/bin/sh\\necho "#blank for $USER$LD_LIBRARY_PATH$(id -un)"' >"/run/a prefix/bin/baton"
chmod 755 "/run/a prefix" "/run/a prefix/bin/baton"
umask 077
exec env -i LD_LIBRARY_PATH=/bundle HOME=/run/home "$@"
"""
PRELUDE = """
import json, os, pwd, stat, subprocess, sys
from pathlib import Path
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.service import account, layout, setup
COMMAND = Path("/run/a prefix/bin/baton")
def see(*facts): print(json.dumps(facts[0] if len(facts) == 1 else facts, default=str))
def facts(path): return f"{path.owner()}:{path.group()} {stat.S_IMODE(path.stat().st_mode):o}"
def refusal(action, *arguments):
    try: action(*arguments)
    except (BatonError, PermissionError) as error: return str(error)
"""


@pytest.fixture(scope="module")
def on_host():
    start = ["unshare", "--mount", "sh", "-c", OVERLAYS, "sh"]
    if os.geteuid() or subprocess.run([*start, "/bin/true"], check=False).returncode:
        pytest.skip("It takes root, a mount namespace and overlayfs.")

    def run(script):
        output = subprocess.check_output([*start, sys.executable, "-c", PRELUDE + textwrap.dedent(script)])
        return list(map(json.loads, output.splitlines()))

    return run


def test_setting_up_needs_no_path_or_systemd_and_no_library_that_the_unpacked_tar_lacks(on_host):
    said, made, blank, loaded = on_host("""
        see(setup.set_up(COMMAND))
        paths = (layout.STATE, layout.SETTINGS.parent, layout.SETTINGS, layout.UNIT)
        see(*map(facts, paths), layout.LINK.readlink(), setup.runs_from(COMMAND.parents[1]), setup.runs_from(Path("/")))
        see(layout.SETTINGS.read_text())
        see(list(sys.modules.keys() & {"grpc", "zenoh", "cryptography", "nacl"}))
    """)
    assert "run `baton serve` as root" in said
    assert made[:4] == ["baton:baton 700", "root:root 755", "root:baton 640", "root:root 644"]
    assert made[4:] == ["/run/a prefix/bin/baton", True, False]
    assert (blank, loaded) == ("#blank for baton\n", [])


def test_the_service_and_its_unit_may_write_to_a_store_that_root_has_moved_until_a_purge(on_host):
    refused, moved, by_service, returned, purged = on_host("""
        from baton_agent.models.files import quietly
        from baton_agent.state import moving
        setup.set_up(COMMAND)
        state, place = StateFolder.locate(), Path("/run/100% ours")
        (state.models / ".downloads").mkdir(parents=True)
        (state.models / ".downloads/part").write_text("weights")
        see(*(refusal(moving.move, state, Path(each), quietly) for each in ("/run/private/store", "/run/a\\nb")))
        moving.move(state, place, quietly)
        see(facts(place), facts(place / "models/.downloads/part"), layout.STORE_DROP_IN.read_text())
        sys.stdout.flush()
        if not os.fork():
            account.give_up_root()
            see(StateFolder.locate(place).store, refusal(moving.move, state, Path("/run/other"), quietly))
            sys.stdout.flush()
            os._exit(0)
        os.wait()
        moving.move(state, layout.STATE, quietly)
        see(place.exists(), layout.STORE_DROP_IN.exists(), (layout.STATE / "models/.downloads/part").read_text())
        moving.move(state, place, quietly)
        os.setresuid(0, 0, 0)
        setup.remove(True)
        see(list(filter(os.path.lexists, (place, layout.STATE, layout.STORE_DROP_IN.parent, "/run/private/store"))))
    """)
    assert "The user baton cannot write to /run/private/store" in refused[0] and "plain ASCII" in refused[1]
    assert moved[:2] == ["baton:baton 700", "baton:baton 600"]
    assert 'RequiresMountsFor="/run/100%% ours"\n' in moved[2] and 'ReadWritePaths="-/run/100%% ours"\n' in moved[2]
    assert by_service[0] == "/run/100% ours" and "Run `sudo baton store /run/other`" in by_service[1]
    assert (returned, purged) == ([False, False, "weights"], [])


def test_an_upgrade_keeps_the_settings_and_a_removal_the_data_too_until_a_purge(on_host):
    upgraded, removed, purged = on_host("""
        enabled = layout.UNIT.parent / "multi-user.target.wants/baton.service"
        setup.set_up(COMMAND)
        layout.SETTINGS.write_text("mine")
        enabled.unlink()
        with account.as_owner_of(layout.STATE):
            StateFolder.locate().key()
        setup.set_up(COMMAND)
        see(layout.SETTINGS.read_text(), enabled.is_symlink())
        everything = (layout.UNIT, layout.LINK, enabled, layout.SETTINGS.parent, layout.STATE)
        for purge in (False, True):
            setup.set_up(COMMAND)
            setup.remove(purge)
            see(*filter(os.path.lexists, everything), "baton" in [user.pw_name for user in pwd.getpwall()])
    """)
    assert upgraded == ["mine", False]
    assert removed == ["/etc/baton", "/var/lib/baton", True]
    assert purged is False


def test_what_is_not_ours_or_cannot_run_is_refused(on_host):
    unit, link, hidden, is_set_up = on_host("""
        for path in (layout.UNIT, layout.LINK):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("the operator's")
            see(refusal(setup.set_up, COMMAND))
            path.unlink()
        COMMAND.parent.chmod(0o700)
        see(refusal(setup.set_up, COMMAND))
        see(layout.is_set_up())
    """)
    assert "Baton did not write it" in unit
    assert "not this install's command" in link
    assert "The user baton cannot run" in hidden
    assert not is_set_up


def test_root_reads_anything_as_the_services_user_and_writes_outside_only_when_it_means_to(on_host):
    state, read, written, backup, afterwards = on_host("""
        setup.set_up(COMMAND)
        layout.STATE.rmdir()
        secret, backup = Path("/run/private/model"), Path("/run/private/backup")
        secret.write_text("weights")
        state = StateFolder.locate()
        state.key()
        see(state.root, list({path.owner() for path in (state.root, *state.root.iterdir())}))
        child = lambda line: subprocess.run(["/bin/sh", "-c", line], capture_output=True, text=True).stdout
        see(secret.read_text(), child(f"cat {secret}; id -un; id -run"))
        see(refusal(backup.touch))
        with account.as_operator():
            backup.touch()
        see(backup.owner(), secret.read_text(), refusal(secret.unlink))
        account.give_up_root()
        see(refusal(secret.read_text), refusal(os.seteuid, 0), child(f"cat {secret}"))
    """)
    assert state == ["/var/lib/baton", ["baton"]]
    assert read == ["weights", "weightsbaton\nbaton\n"]
    assert "Permission denied" in written
    assert backup[:2] == ["root", "weights"]
    assert all([backup[2], *afterwards[:2]])
    assert afterwards[2] == ""


def test_an_ordinary_user_is_told_to_use_sudo_unless_they_have_a_node_of_their_own(on_host):
    refused, changing, own = on_host("""
        setup.set_up(COMMAND)
        Path("/run/home").mkdir()
        os.chown("/run/home", 54321, 54321)
        os.setuid(54321)
        see(refusal(StateFolder.locate))
        see(refusal(setup.restart))
        os.environ["BATON_STATE"] = "~/.local/state/baton"
        StateFolder.locate().key()
        del os.environ["BATON_STATE"]
        see(StateFolder.locate().root)
    """)
    assert "run this command with sudo" in refused
    assert "sudo" in changing
    assert own == "/run/home/.local/state/baton"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="It takes systemd-analyze.")
def test_systemd_finds_no_fault_in_the_unit_and_rates_it_well_confined(tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("=/usr/bin/baton ", "=/bin/true "))
    assert f"\nRestartPreventExitStatus={WRONG_SETTING_STATUS}\n" in unit.read_text()
    verified = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True, check=True)
    assert "baton" not in verified.stderr
    subprocess.run(["systemd-analyze", "security", "--offline=yes", "--threshold=25", unit], check=True)
