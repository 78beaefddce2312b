"""Real ranks under torchrun. They meet through files: a TCP store listens on every address."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
}


def torchrun(folder, ranks, *arguments):
    """The script gets `--init-method URL` last. Its output comes as lines of text."""
    meeting = Path(tempfile.mkdtemp(dir=folder))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint={meeting / 'agent'}", *map(str, arguments)]
    command += ["--init-method", (meeting / "ranks").as_uri()]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | _VARIABLES)
