"""The user's account on a set of machines, one of which is called login and has an sshd."""

import getpass
import os

from tests.testbed import sshd


class Login:
    """Call it with a command, to run that as the user on the login node."""

    def __init__(self, booted, directory):
        self.machines = booted
        self.forward = booted.forward
        self.user = getpass.getuser()
        self.directory = directory
        self.home = directory / "home"
        self.ssh_config = None  # in which the login node is `login`

    def _as_user(self, argv):
        ids = [f"--reuid={os.getuid()}", f"--regid={os.getgid()}", "--init-groups"]
        return ["setpriv", *ids, "--reset-env", "env", f"--chdir={self.home}", *argv]

    def __call__(self, *argv):
        return self.machines.run("login", *self._as_user(argv))

    def attempt(self, *argv):
        return self.machines.attempt("login", *self._as_user(argv))

    def admin(self, script, on="login"):
        return self.machines.run(on, "bash", "-ec", script)

    def prologue(self, programs):
        """A backend's prologue that puts that directory on PATH."""
        return f"export PATH={programs}:$PATH"

    def add_user(self):
        self.home.mkdir()
        self.admin(f"""
            echo '{self.user}:*:{os.getuid()}:{os.getgid()}::{self.home}:/bin/bash' >>/etc/passwd
            echo '{self.user}:*:{os.getgid()}:' >>/etc/group
        """)

    def start_sshd(self):
        server = sshd.Sshd(self.directory, self.machines.publish("login", 22))
        server.write_files("login", "127.0.0.1:22")
        self.admin(f"mkdir /run/sshd; /usr/sbin/sshd -f {server.server_config} -E /run/sshd.log")
        self.ssh_config = server.config
