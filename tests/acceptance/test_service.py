"""What an operator does with the .deb and the tar in dist/, on a minimal Debian host. It needs root."""

import json
import shlex
import subprocess

import pytest

from tests.acceptance.debian import debian_host
from tests.acceptance.packages import artifact
from tests.gguf_models import smol_gguf
from tests.harness import wait_for
from tests.models import SMOL, download

pytestmark = pytest.mark.timeout(1800)  # a test installs up to three times

SETTINGS = "/etc/baton/baton.conf"
QUESTION = "'What is the capital of France?' --temperature 0 --max-tokens 10"


@pytest.fixture(scope="module")
def carried():
    artifacts = {f"/media/baton.{kind}": artifact(kind) for kind in ("deb", "tar")}
    models = {f"/root/smol/{file.name}": file for file in download(SMOL).iterdir() if file.is_file()}
    return artifacts | models | {"/root/fast.gguf": smol_gguf()}


def unit(host, field):
    return host.run(f"systemctl show baton --value --property={field}").stdout.strip()


def status(host):
    return json.loads(host.run("baton status --json").stdout)


def is_ready(host):
    return {each["state"] for each in status(host)["deployments"]} == {"ready"}


def exists(host, path):
    return host.run(f"test -e {path} -o -L {path}", check=False).returncode == 0


def test_the_deb_serves_confined_across_a_reboot_an_upgrade_and_a_removal(carried, tmp_path):
    with debian_host(tmp_path, systemd=True, carried=carried) as host:
        host.run("chmod 700 /root; ! command -v python3 && umask 077 && dpkg -i /media/baton.deb")
        assert host.run("dpkg --verify baton; systemd-analyze verify baton.service 2>&1").stdout == ""
        host.run("systemd-analyze security --threshold=25 baton.service")
        assert "sudo" in host.run("useradd -m ann && su ann -c 'baton status'", check=False).stderr

        host.run("baton import /root/smol && baton import /root/fast.gguf")
        host.run(f"printf 'BATON_MODEL=smol\\nslices = 2\\ncontext = 512\\nlisten = 127.0.0.1:9000\\n' >>{SETTINGS}")
        host.run("systemctl restart baton && baton deploy fast --context 512")
        wait_for(lambda: is_ready(host), timeout_s=500)
        for model in ("smol", "fast"):
            assert "Paris" in host.run(f"baton chat {model} {QUESTION}").stdout
        host.run("baton invite && baton backup -o /root/backup.tar && baton export fast -o /root/fast.tar")
        assert host.run("stat -c %U /root/backup.tar /root/fast.tar").stdout.split() == ["root", "root"]
        assert host.run("find /var/lib/baton ! -user baton").stdout == ""
        assert "dpkg -r baton" in host.run("baton uninstall", check=False).stderr
        key = host.run("baton undeploy smol && baton key").stdout.splitlines()[-1]
        host.run(f"sed -i '/^BATON_MODEL/d; /^slices/d; /^context/d' {SETTINGS}")

        line = "baton chat fast 'Tell a long story.' --temperature 0 --max-tokens 60"
        with host.start(line, stdout=subprocess.PIPE) as answer:
            answer.stdout.read(1)
            host.run("systemctl stop baton")
            answer.communicate()
        assert (answer.returncode, unit(host, "Result")) == (0, "success")

    with debian_host(tmp_path, systemd=True, carried=carried) as host:
        wait_for(lambda: is_ready(host))
        settings, before = host.path(SETTINGS).read_text(), unit(host, "MainPID")
        host.run("dpkg -i /media/baton.deb")
        assert unit(host, "MainPID") not in (before, "0")
        assert status(host)["url"] == "http://127.0.0.1:9000"

        host.run("dpkg -r baton")
        assert unit(host, "LoadState") == "not-found"
        assert not any(exists(host, path) for path in ("/opt/baton/lib/baton", "/usr/bin/baton", "/usr/lib/baton"))
        assert host.path(SETTINGS).read_text() == settings
        assert "keys and models are still in /var/lib/baton" in host.run("dpkg -P baton").stdout
        assert not exists(host, "/etc/baton")
        host.run("dpkg -i /media/baton.deb")
        assert host.run("baton key").stdout.strip() == key
        wait_for(lambda: is_ready(host))


def test_the_tar_sets_up_a_service_that_stops_on_a_wrong_setting(carried, tmp_path):
    prefix = shlex.quote("/srv/operator's préfix %i")
    with debian_host(tmp_path, systemd=True, carried=carried) as host:
        host.run(f"tar xf /media/baton.tar && PATH= baton-node-agent/baton install --service --prefix {prefix}")
        host.run("rm -r baton-node-agent && baton status")

        assert host.run(f"echo 'listn = :1' >>{SETTINGS}; systemctl restart baton", check=False).returncode != 0
        assert (unit(host, "ActiveState"), unit(host, "NRestarts")) == ("failed", "0")
        wait_for(lambda: "The nearest is BATON_LISTEN" in host.run("journalctl -u baton").stdout)

        host.run(f"sed -i '$d' {SETTINGS}; mv /var/lib/baton /home/disk && ln -s /home/disk /var/lib/baton")
        host.run("systemctl start baton && baton status && systemctl stop baton")
        host.run("rm /var/lib/baton && systemctl start baton && baton status")

        host.run("baton uninstall --purge --yes")
        assert host.run("find /etc /srv /usr /var -name '*baton*'; getent passwd baton", check=False).stdout == ""


def test_without_systemd_a_failed_install_can_be_finished_and_nothing_is_written_outside_the_state(carried, tmp_path):
    with debian_host(tmp_path, carried=carried) as host:
        assert host.run("mount -t tmpfs -o size=50m tmpfs /opt && dpkg -i /media/baton.deb", check=False).returncode
        assert "run `baton serve` as root" in host.run("umount /opt && dpkg --configure baton").stderr

        # Root's own node could write anywhere. The service's gets a read-only tree.
        for state, before in (("/state", "export BATON_STATE=/state"), ("/var/lib/baton", "mount -Bo ro /opt /opt")):
            host.run("mkdir -p /state && touch /run/mark")
            model = "smol" if state == "/state" else "fast.gguf"
            line = f"echo $$; {before}; exec baton serve /root/{model} --slices 2 --context 512"
            with host.start(line, stdout=subprocess.PIPE, text=True) as node:
                pid = int(node.stdout.readline())
                try:
                    name, _, _ = node.stdout.readline().partition(" is ready")
                    assert "Paris" in host.run(f"BATON_STATE={state} baton chat {name} {QUESTION}").stdout
                    owners = host.run("stat -c %U $(grep -l 'baton_[w]orker' /proc/[0-9]*/cmdline)").stdout.split()
                    # Two workers, and the first one's confined child.
                    assert owners == ["root" if state == "/state" else "baton"] * 3
                finally:
                    host.run(f"kill {pid}", check=False)
            assert node.returncode == 0
            # A folder's time shows even a file that was made and deleted. OpenMP makes one so, in shared memory.
            changed = host.run(f"find / /dev /dev/shm /run -xdev -path {state} -prune -o -cnewer /run/mark -print")
            assert set(changed.stdout.split()) <= {"/dev/shm"}
