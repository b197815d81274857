"""A new user's terminal: a copy of the checkout, the binary on the path, and no keys."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from manual import ROOT, save
from product import BINARY, PATIENCE

COPIED = ["clients/python/src", "deploy", "docs", "examples", "proto"]

# Tests own no fixed port. So in the samples and in the copy, each of these stands for a free one.
FIXED_PORT = re.compile(r"(?<=:)(770\d|5005\d)\b")

# The examples' scripts are paced for a person to watch. tests/e2e/examples.rs plays them at that pace.
DELAY = re.compile(r"(?<=delay: )[\d.]+m?s")


class Terminal(ExitStack):
    def __init__(self, home):
        super().__init__()
        self.home, self.folder, self.ports, self.started = home, home / "checkout", {}, 0
        for part in COPIED:
            shutil.copytree(ROOT / part, self.folder / part, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        for path in [*self.folder.rglob("*.py"), *self.folder.rglob("*.yaml")]:
            save(DELAY.sub("20ms", self.on_free_ports(path.read_text(encoding="utf-8"))), path)
        (home / "bin").mkdir()
        (home / "bin/retinue").symlink_to(BINARY)
        # Otherwise curl succeeds whatever the server answers.
        save("fail-with-body\nno-progress-meter\n", home / ".curlrc")
        self.variables = {
            "HOME": str(home),
            "PWD": str(self.folder),
            "PATH": os.pathsep.join([str(home / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(self.folder / "clients/python/src"),
            "RETINUE_LISTEN": self.on_free_ports("127.0.0.1:7700"),
        }

    def on_free_ports(self, text):
        def free(fixed):
            while fixed[0] not in self.ports:
                with socket.create_server(("127.0.0.1", 0)) as probe:
                    if (port := str(probe.getsockname()[1])) not in self.ports.values():
                        self.ports[fixed[0]] = port
            return self.ports[fixed[0]]

        return FIXED_PORT.sub(free, text)

    def follow(self, sample):
        """Does what the page asks of its reader. Returns the exit status and the output, of a server so far."""
        marks, script = sample.marks, sample.text.replace("cargo run -- ", "retinue ")
        if sample.language == "python":
            script = f"python -c {shlex.quote(sample.text)}"
        if "given" in marks:
            status, output = self.run(marks["given"], "")
            assert status == 0, output
        with ExitStack() as sample_ends:
            if "with" in marks:
                sample_ends.callback(stop, self.serve(marks["with"])[0])
            if "keeps running" in marks:
                return 0, self.serve(script)[1]
            return self.run(script, f"{marks['stdin']}\n" if "stdin" in marks else "")

    def run(self, script, stdin):
        left = self.home / "variables"
        shell, log = self.start(f"set -a; trap 'env -0 >{shlex.quote(str(left))}' EXIT\n{script}", stdin)
        status = shell.wait(PATIENCE)
        self.variables = dict(entry.split("=", 1) for entry in left.read_text().split("\0") if entry)
        return status, log.read_text(encoding="utf-8")

    def serve(self, script):
        shell, log = self.start(script, "")
        give_up = time.monotonic() + PATIENCE
        while not listens(shell):
            assert shell.poll() is None, f"{script} ended:\n{log.read_text()}"
            assert time.monotonic() < give_up, f"{script} does not listen:\n{log.read_text()}"
            time.sleep(0.05)
        return shell, log.read_text(encoding="utf-8")

    def start(self, script, stdin):
        self.started += 1
        typed, log = self.home / f"{self.started}.in", self.home / f"{self.started}.log"
        save(stdin, typed)
        with typed.open() as source, log.open("w") as sink:
            shell = subprocess.Popen(
                ["bash", "-euo", "pipefail", "-c", self.on_free_ports(script)],
                cwd=self.variables["PWD"],
                env=self.variables,
                stdin=source,
                stdout=sink,
                stderr=sink,
                start_new_session=True,
            )
        self.callback(stop, shell)
        return shell, log


def group_of(shell):
    """What it started and is still alive, also if the shell itself has ended."""
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(pid) == shell.pid and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def listens(shell):
    with suppress(psutil.Error):
        return any(link.status == psutil.CONN_LISTEN for member in group_of(shell) for link in member.net_connections())
    return False


def stop(shell):
    """Returns once its port and its database are free."""
    while group_of(shell):
        with suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        time.sleep(0.02)
    shell.wait()
