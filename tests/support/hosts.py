"""Machines with a real sshd, and a real Slurm among them. Each is a set of namespaces.

They share a bridge that leads nowhere else. Their user is not root, and of this machine's files
they see neither the project nor the tests' folders. Each has a simulated card under its Python.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from podguard.providers.sim import filesystem
from podguard.providers.sim.scenario import ImageSpec

from . import CARD, ROOT, eventually, machines, run, write
from .parts import program

USER, STRANGER = 4242, 4243
TORCH = "2.8.0+cu128"
_SYSTEM = "/usr/sbin:/usr/bin:/sbin:/bin"
_ITS_CARD = "import os; os.environ['SIMCARD'] = open('/run/card').read()\n"
_SSHD = """\
HostKey {own}/key
AuthorizedKeysFile {top}/identity.pub
PidFile none
UsePAM no
StrictModes no
KbdInteractiveAuthentication no
MaxStartups 100
SetEnv {variables}
"""
_SLURM = """\
ClusterName=rig
SlurmctldHost=login
SlurmUser=root
StateSaveLocation={top}/slurm/state
SlurmdSpoolDir={top}/slurm/%n
SlurmdPidFile=/run/slurmd.pid
SlurmctldPidFile=/run/slurmctld.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=n[1-{nodes}] CPUs=8 RealMemory=4000 Gres=gpu:a40:{gpus}
PartitionName=gpu Nodes=ALL Default=YES MaxTime=60 State=UP PriorityTier=1
PartitionName=urgent Nodes=ALL MaxTime=60 State=UP PriorityTier=2
"""


class Host:
    def __init__(self, network, name, number, home):
        self.network, self.name, self.home = network, name, home
        self.address, self.number = f"10.77.0.{number}", number
        self.folder = network.folder / name
        self.runs = home / ".podguard-runs"
        self.pid = None

    def run(self, *command, user=USER, **options):
        return run(*self.command(*command, user=user), **options)

    def command(self, *command, user=USER):
        variables = (f"{name}={value}" for name, value in self.variables.items())
        return [
            *("nsenter", "-a", "-t", str(self.pid), f"--setuid={user}", f"--setgid={user}"),
            *("/usr/bin/env", "-i", "-C", "/", f"HOME={self.home}", *variables, *map(str, command)),
        ]

    def set_card(self, **card):
        described = machines.card(machine=self.number, has_own_network=True, **card)["SIMCARD"]
        targets = {"targets": ImageSpec(torch=TORCH).targets.split(), "torch": TORCH}
        whole = {**json.loads(described), **targets, "host_packages": site.getsitepackages()}
        Path(f"/proc/{self.pid}/root/run/card").write_text(json.dumps(whole))

    def files(self):
        """Return the size and time of all that is the user's, outside podguard's folder."""
        tops = (each for each in self.home.iterdir() if each != self.runs)
        paths = (path for top in tops for path in (top, *top.rglob("*")))
        own = (path for path in paths if "__pycache__" not in path.parts and not path.is_dir())
        return {path: (path.lstat().st_size, path.lstat().st_mtime_ns) for path in own}

    def processes(self, user=USER):
        """Return the command lines of a user's processes."""
        listing = self.run("ps", "-ww", "-o", "stat=,args=", "-u", user, user=0).stdout
        return [line.split(None, 1)[1] for line in listing.splitlines() if line[0] != "Z"]

    def pods(self):
        found = self.runs.iterdir() if self.runs.exists() else ()
        return sorted(each.name for each in found if not each.name.startswith("code-"))

    def listening(self):
        return self.run("ss", "-Hltun", user=0).stdout

    def cut(self):
        """End every connection to it, as a network would."""
        for note in (self.folder / "connections").iterdir():
            with contextlib.suppress(OSError):
                if self.address in Path(f"/proc/{note.name}/cmdline").read_text():
                    os.kill(int(note.name), signal.SIGKILL)

    @contextlib.contextmanager
    def out_of_reach(self):
        (self.folder / "down").touch()
        self.cut()
        try:
            yield
        finally:
            (self.folder / "down").unlink()

    def lose_power(self):
        """End all that the user runs there at once."""
        self.run("pkill", "-STOP", "-u", USER, user=0)
        self.run("pkill", "-KILL", "-u", USER, user=0)


class Network(contextlib.ExitStack):
    """`variables` are those with which this machine's `ssh` knows the hosts by name."""

    def __enter__(self):
        if os.geteuid():
            pytest.skip("needs root, to make namespaces")
        super().__enter__()
        self.folder = top = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="site-")))
        top.chmod(0o755)
        self.hosts = {}
        bridge = "ip link add br0 type bridge; ip addr add 10.77.0.1/24 dev br0; ip link set br0 up"
        self._bridge = self._namespaces(["--net"], bridge)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", top / "identity")
        options = f"IdentityFile {top}/identity\nUserKnownHostsFile {top}/known\nUser user\n"
        wrapper = f'#!/bin/sh\nexec {program("ssh")} -F {top}/config "$@"\n'
        names = "".join(f"10.77.0.{10 + n} n{n}\n" for n in range(1, 9))
        write({"config": options, "known": "", "bin/ssh": wrapper, "hosts": names}, top)
        (top / "bin/ssh").chmod(0o755)
        self.variables = {"PATH": f"{top}/bin:{os.environ['PATH']}"}
        return self

    def add(self, name, /, *, torch=True, python=True, home=None, env=None, binds=(), **card):
        """Start a host. Those with the same `home` also share their Python."""
        number = 10 + int(name[1:]) if name[1:].isdigit() else 30 + len(self.hosts)
        host = self.hosts[name] = Host(self, name, number, self.folder / f"home-{home or name}")
        path = self._make_home(host.home, torch) if python else []
        host.python = host.home / "env/usr/local/bin/python"
        host.variables = {"PATH": ":".join([*path, _SYSTEM]), **(env or {})}
        self._write_settings(host)
        host.pid = self._namespaces(["--net", "--uts", "--ipc"], self._boot(host, python, binds))
        host.set_card(**card)
        wire = f"v{number}"
        pair = f"ip link add {wire} master br0 up type veth peer name eth0 netns {host.pid}"
        self._check(run("nsenter", "-n", "-t", self._bridge, *pair.split()))
        # As on many a cluster, one interface leads nowhere, and the host's name to its loopback.
        script = f"""ip link set lo up; ip link add dead0 type veth peer name dead1
            ip addr add 172.17.0.{number}/32 dev dead0; ip link set dead0 up; ip link set dead1 up
            ip addr add {host.address}/24 dev eth0; ip link set eth0 up
            {program("sshd")} -f {host.folder}/sshd -E {host.folder}/sshd.log"""
        self._check(host.run("sh", "-ec", script, user=0))
        return host

    def start_slurm(self, *cards, gpus=1, **options):
        """Start a login host, and the nodes n1, n2 and so on, each with its card."""
        top, settings = self.folder, self.folder / "slurm"
        files = {
            "slurm.conf": _SLURM.format(top=top, nodes=len(cards), gpus=gpus),
            "gres.conf": "".join(
                f"Name=gpu Type=a40 File=/run/nvidia{number}\n" for number in range(gpus)
            ),
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",
            "munge.key": os.urandom(128),
        }
        write(files, settings)
        (settings / "munge.key").chmod(0o600)
        with (top / "hosts").open("a") as names:
            names.write(f"10.77.0.{30 + len(self.hosts)} login\n")
        env = {"SLURM_CONF": str(settings / "slurm.conf"), **options.pop("env", {})}
        options.update(home="cluster", env=env)
        login = self.add("login", count=0, **options)
        nodes = [self.add(f"n{n}", count=gpus, **c, **options) for n, c in enumerate(cards, 1)]
        for host in (login, *nodes):
            daemon = program("slurmctld" if host is login else "slurmd")
            script = f"""mkdir /run/munge
                for n in $(seq 0 {gpus}); do mknod /run/nvidia$n c 1 3; done
                {program("munged")} --force --key-file {settings}/munge.key \
                    --log-file /run/munge/log --seed-file /run/munge/seed
                {daemon} -L {host.folder}/slurm.log"""
            self._check(host.run("sh", "-ec", script, user=0))
        eventually(lambda: login.run("sinfo", "-h", "-o%t").stdout.split() == ["idle"])
        return login, nodes

    def configure(self, text):
        """Add to the user's configuration of ssh."""
        with (self.folder / "config").open("a") as config:
            config.write(text)

    def _make_home(self, home, torch):
        if not home.exists():
            filesystem.unpack(ImageSpec(torch=TORCH) if torch else ImageSpec(), home / "env")
            for packages in home.glob("env/usr/**/site-packages"):
                (packages / "0.pth").write_text(_ITS_CARD)
            run("chown", "-hR", f"{USER}:{USER}", home)
        return [f"{home}/env/usr/local/bin", f"{home}/env/usr/bin"]

    def _write_settings(self, host):
        own, top = host.folder, self.folder
        users = {"user": (USER, host.home), "stranger": (STRANGER, "/")}
        passwd = (f"{name}:*:{uid}:{uid}::{home}:/bin/sh\n" for name, (uid, home) in users.items())
        variables = " ".join(f'"{name}={value}"' for name, value in host.variables.items())
        loopback = "127.0.0.1 localhost\n" + f"127.0.1.1 {host.name}\n" * (host.name != "login")
        connect = f"""#!/bin/sh
            [ -e {own}/down ] && {{ echo "ssh: connect: No route to host" >&2; exit 1; }}
            : > {own}/connections/$$
            exec nsenter -n -t {self._bridge} {program("busybox")} nc {host.address} 22\n"""
        files = {
            "passwd": Path("/etc/passwd").read_text() + "".join(passwd),
            "group": Path("/etc/group").read_text() + f"user:x:{USER}:\n",
            "hosts": loopback + (top / "hosts").read_text(),
            "sshd": _SSHD.format(own=own, top=top, variables=variables),
            "connect": connect,
        }
        write(files, own)
        (own / "connect").chmod(0o755)
        (own / "connections").mkdir()
        host.home.mkdir(exist_ok=True)
        shutil.chown(host.home, USER, USER)
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", own / "key")
        with (top / "known").open("a") as known:
            known.write(f"{host.name},{host.address} {(own / 'key.pub').read_text()}")
        self.configure(f"Host {host.name}\n  ProxyCommand {own}/connect\n")

    def _boot(self, host, has_python, binds):
        """Return the script that hides this machine's files, but for those that a host needs."""
        python = [sys.base_prefix, *site.getsitepackages(), sysconfig.get_path("scripts"), CARD]
        needed = [shlex.quote(str(each)) for each in (self.folder, *python, *binds)]
        hidden = sorted({"/tmp", "/run", "/home", "/root", tempfile.gettempdir(), str(ROOT)})
        lines = [
            f"hostname {host.name}; mount -t tmpfs none /mnt",
            *(f"mkdir /mnt/{n}; mount --bind {path} /mnt/{n}" for n, path in enumerate(needed)),
            *(f"mkdir -p {path}; mount -t tmpfs -o mode=755 none {path}" for path in hidden),
            *(f"mkdir -p {path}; mount --move /mnt/{n} {path}" for n, path in enumerate(needed)),
            *(f"mount --bind {host.folder}/{n} /etc/{n}" for n in ("passwd", "group", "hosts")),
            "chmod 1777 /tmp; mkdir /run/sshd; touch /run/card",
        ]
        if not has_python:
            lines.append("for p in /usr/bin/python3.*; do mount --bind /dev/null $p; done")
        return "\n".join(lines)

    def _namespaces(self, kinds, script):
        """Return the id of their first process, which ends when this one closes its input."""
        command = [
            "unshare",
            *kinds,
            "--pid",
            "--fork",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
        ]
        process = subprocess.Popen(
            [*command, f"{script}\necho ready; cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            env={"PATH": _SYSTEM},
        )
        self.enter_context(process)
        self.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())

    @staticmethod
    def _check(done):
        assert done.returncode == 0, done.stderr
