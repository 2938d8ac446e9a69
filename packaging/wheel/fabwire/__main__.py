"""Starts the packaged command, or says what to install if this machine's libfabric will not do."""

import os
import signal
import subprocess
import sys
from pathlib import Path

COMMAND = Path(__file__).resolve().parent / "bin" / "fabwire"

ADVICE = """\
fabwire: error: fabwire uses this machine's libfabric, 1.17 or newer, and cannot load one.

  Debian, Ubuntu:  sudo apt-get install libfabric1
  Fedora, RHEL:    sudo dnf install libfabric
  AWS with EFA:    the EFA installer puts one in /opt/amazon/efa
  Without root:    conda install -c conda-forge libfabric

If it is outside the system's folders, add the folder of libfabric.so.1 to LD_LIBRARY_PATH.
The loader said: """


def main() -> None:
    # The command's own loader must judge: Python's may search other folders.
    trial = subprocess.run([COMMAND, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    complaint = trial.stderr.decode(errors="replace").strip()
    if not trial.stdout and "libfabric.so" in complaint:
        sys.exit(ADVICE + complaint)
    # Python ignores these, and a job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(COMMAND, ["fabwire", *sys.argv[1:]])


if __name__ == "__main__":
    main()
