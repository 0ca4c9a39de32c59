"""Two ranks under `torchrun`, on the loopback address."""

import socket
import subprocess
import sys

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def torchrun(*args, folder, variables):
    """What the ranks print."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=variables | LOOPBACK, text=True, **pipes) as launcher:
        try:
            printed, log = launcher.communicate(timeout=300)
        finally:
            launcher.terminate()  # which it passes on to the ranks
    assert launcher.returncode == 0, log
    return printed
