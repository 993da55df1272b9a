"""A one-node SLURM cluster with a CPU partition, a GPU partition and two pretend GPUs."""

import ctypes
import os
import shutil
import socket
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.waiting import wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "ip")
CLONE_NEWNET = 0x40000000


def why_unavailable():
    if absent := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"SLURM is not installed: no {', '.join(absent)}"
    return None if os.geteuid() == 0 else "starting SLURM needs root"


@contextmanager
def loopback_only():
    """Moves this thread, and all that it starts, into a network of its own."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as home:
        if libc.unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            # getaddrinfo gives SLURM no IPv4 result while 127.0.0.1 is the only address.
            subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
            yield
        finally:
            libc.setns(home.fileno(), CLONE_NEWNET)


@contextmanager
def cluster(min_job_age=3600):
    """Yields the environment in which SLURM's commands reach the cluster."""
    with ExitStack() as stack:
        stack.enter_context(loopback_only())
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, as it holds a socket
        home.chmod(0o755)
        env = _configure(home, min_job_age)

        def start(*command):
            log = stack.enter_context((home / f"{command[0]}.out").open("w"))
            daemon = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.callback(daemon.terminate)

        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        files = {"key-file": "key", "socket": "munge", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{flag}={home / name}" for flag, name in files.items()))
        wait_until((home / "munge").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: ask(env, "sinfo", "--noheader", "--partition=gpu", "--format=%T") == ["idle"], 90)
        stack.callback(_drain, env)
        yield env


def ask(env, *command):
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout.splitlines()


def _drain(env):
    ask(env, "scancel", "--user=root")
    wait_until(lambda: not ask(env, "squeue", "--noheader"), 60)


def _configure(home, min_job_age):
    node = socket.gethostname().partition(".")[0]
    for number in (0, 1):
        os.mknod(home / f"gpu{number}", stat.S_IFCHR | 0o600, Path("/dev/null").stat().st_rdev)
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-1]\n")
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{node}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={home}/munge",
        "StateSaveLocation": home / "state",
        "SlurmdSpoolDir": home / "spool",
        "SlurmctldPidFile": home / "controller.pid",
        "SlurmdPidFile": home / "node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "MailProg": shutil.which("true"),
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SlurmdParameters": "config_overrides",  # the node claims more than the machine has
        "SchedulerParameters": "batch_sched_delay=0",
        "MinJobAge": min_job_age,
        "GresTypes": "gpu",
        "NodeName": f"{node} NodeAddr=127.0.0.1 CPUs=32 RealMemory=256000 Gres=gpu:2",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += [f"PartitionName={name} Nodes=ALL" for name in ("cpu", "gpu", "other Default=YES")]
    conf = home / "slurm.conf"
    conf.write_text("\n".join(lines) + "\n")
    for folder in ("state", "spool", "bin"):
        (home / folder).mkdir()
    # Snakemake clears SLURM_* before it calls srun, which a real cluster's default path makes up for.
    (home / "bin/srun").write_text(f'#!/bin/sh\nexport SLURM_CONF={conf}\nexec {shutil.which("srun")} "$@"\n')
    (home / "bin/srun").chmod(0o755)
    return os.environ | {"SLURM_CONF": str(conf), "PATH": f"{home / 'bin'}:{os.environ['PATH']}"}
