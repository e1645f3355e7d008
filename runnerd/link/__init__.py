"""The daemon's connection to each machine that it uses: a login node, a GPU box or a TPU VM.

A *transport* (`local`, `ssh` or `openssh`) starts one bash on the machine. `bootstrap` writes the
input that turns that bash into the *relay*, a part of the agent's package that runs commands and
reads and writes mailboxes there. `link` keeps the relay running and calls it, and `machine` wraps
those calls in the methods that the rest of the daemon uses. `runnerd shell` opens a link of its
own, which `shell` drives.

One lasting connection for everything means one login, which matters at sites that count or slow
down logins. It also means that nothing has to be installed on the machine but bash and Python.
"""
