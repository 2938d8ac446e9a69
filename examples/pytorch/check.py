#!/usr/bin/env python3
"""Checks fabwire under real NCCL, with eager on and off.

Run it as it is for two processes on this machine (one GPU is enough), or under torchrun on a
cluster. It compares exact results, and proves that fabwire carried the traffic.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from evidence import Evidence

HERE = Path(__file__).resolve().parent
EAGER_LIMITS = (8192, 0)
# An empty variable with one of these prefixes counts as unset.
SETTINGS = ("NCCL_", "FABWIRE_", "FI_")


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("fabwire-check"),
        help="the folder for NCCL's logs and fabwire's counters (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout", type=int, default=300, help="seconds for each run (default: %(default)s)"
    )
    parser.add_argument(
        "--system-libfabric",
        action="store_true",
        help="in a pack, use the machine's libfabric, as RDMA hardware needs",
    )
    parser.add_argument(
        "--backend",
        choices=("nccl", "gloo"),
        default="nccl",
        help="gloo tries this script without a GPU; fabwire then carries nothing",
    )
    arguments = parser.parse_args(words)
    if arguments.timeout <= 0:
        parser.error(f"--timeout must be above 0, not {arguments.timeout}")
    return arguments


def worker_environment(given: Mapping[str, str], libraries: list[Path]) -> dict[str, str]:
    """The variables that make NCCL use fabwire. The user's choice of plugin and interface stays."""
    given = {name: value for name, value in given.items() if value or not name.startswith(SETTINGS)}
    defaults = {"NCCL_NET_PLUGIN": "fabwire", "NCCL_NET_PLUGIN_REF_COUNT": "1"}
    forced = {"NCCL_NET": "fabwire", "NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
    if given.get("LOCAL_WORLD_SIZE") == given["WORLD_SIZE"]:
        # On one machine NCCL would avoid the network, and refuse two ranks on one GPU.
        # With different host ids it takes each rank for a machine of its own.
        forced |= {"NCCL_HOSTID": f"rank{given['RANK']}", "NCCL_MNNVL_ENABLE": "0"}
        defaults |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        if not given.keys() & {"FABWIRE_PROVIDER", "FI_PROVIDER", "FI_TCP_IFACE"}:
            defaults["FABWIRE_DEVICES"] = "lo"
    search = [str(folder) for folder in libraries if folder.is_dir()]
    if search:
        # An empty entry would mean the current folder.
        forced["LD_LIBRARY_PATH"] = ":".join(filter(None, [*search, given.get("LD_LIBRARY_PATH")]))
    return defaults | dict(given) | forced


def run_worker(arguments: argparse.Namespace, rank: int, limit: int) -> Evidence:
    """Runs this rank's collectives in a new process, and reads what it left."""
    log, stats = (
        arguments.output.resolve() / f"eager-{limit}-rank-{rank}.{ending}"
        for ending in ("log", "json")
    )
    # A file from an earlier run must not pass for proof.
    log.unlink(missing_ok=True)
    stats.unlink(missing_ok=True)
    libraries = [HERE / "lib"] + ([] if arguments.system_libfabric else [HERE / "libfabric"])
    environment = worker_environment(os.environ, libraries) | {
        "FABWIRE_EAGER_MAX_SIZE": str(limit),
        "FABWIRE_STATS_FILE": str(stats),
        "NCCL_DEBUG_FILE": str(log),
    }
    command = [sys.executable, str(HERE / "collectives.py")]
    command += [arguments.backend, f"eager-{limit}", str(arguments.timeout)]

    evidence = Evidence()
    try:
        subprocess.run(command, env=environment, timeout=arguments.timeout, check=True)
    except subprocess.TimeoutExpired:
        evidence.problems.append(f"no result in {arguments.timeout} s; see {log}")
    except subprocess.CalledProcessError as error:
        evidence.problems.append(f"ended with status {error.returncode}; see above, and {log}")
    else:
        if arguments.backend == "nccl":
            evidence.read_log(log)
            evidence.read_stats(stats, limit)
    return evidence


def verdict(total: Evidence, backend: str, limit: int) -> tuple[bool, str]:
    problems = total.problems or (total.doubts(limit) if backend == "nccl" else [])
    notes = [total.gpu_direct_summary()] if total.connections["fabwire"] else []
    if problems:
        return False, "\n  ".join([f"FAILED  eager limit {limit}:", *problems, *notes])
    proof = total.summary() if backend == "nccl" else "on gloo, so fabwire carried nothing"
    return True, "\n  ".join([f"ok      eager limit {limit}: exact results; {proof}", *notes])


def run_rank(arguments: argparse.Namespace) -> bool:
    """Every rank learns the whole job's verdict; rank 0 prints it."""
    timeout = timedelta(seconds=arguments.timeout + 60)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=timeout))
    if world_size < 2:
        sys.exit("check.py: one rank has nobody to talk to; start at least 2")
    arguments.output.mkdir(parents=True, exist_ok=True)
    all_passed = True
    for limit in EAGER_LIMITS:
        store.set(f"evidence/{limit}/{rank}", run_worker(arguments, rank, limit).to_json())
        ranks = [store.get(f"evidence/{limit}/{peer}").decode() for peer in range(world_size)]
        passed, text = verdict(Evidence.combine(ranks), arguments.backend, limit)
        all_passed &= passed
        if rank == 0:
            print(text, flush=True)
    # torchrun ends every rank when one fails, so none may leave before rank 0 has printed.
    if rank == 0:
        store.set("printed", "")
    store.wait(["printed"])
    return all_passed


def main() -> int:
    arguments = parse_arguments(sys.argv[1:])
    if arguments.backend == "nccl" and not (dist.is_nccl_available() and torch.cuda.is_available()):
        sys.exit(
            f"check.py: PyTorch {torch.__version__} has no NCCL or sees no GPU. "
            "--backend gloo tries this script without one"
        )
    if "RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.execv(sys.executable, [*torchrun, __file__, *sys.argv[1:]])
    return 0 if run_rank(arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
