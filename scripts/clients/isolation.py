"""Keeps other people's programs off the network, since some call out despite their opt-outs."""

import os
import socket
import subprocess
import sys

_INSIDE = "CHECK_CLIENTS_ISOLATED"


def isolate() -> None:
    """Start this script again in Linux namespaces that have only loopback, and end with it."""
    if _INSIDE not in os.environ:
        flags = ["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command = ["unshare", *flags, sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("this network namespace has more than loopback, so nothing is run")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def environment(home: str, **more: str) -> dict[str, str]:
    """With a throwaway home, and none of the user's keys or proxies."""
    return {"HOME": home, "TMPDIR": home, "PATH": os.environ["PATH"], "LANG": "C.UTF-8", **more}
