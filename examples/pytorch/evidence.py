"""Decides, from NCCL's log and fabwire's counters, whether fabwire carried a run's traffic.

Right results alone prove nothing: NCCL may have used NVLink, shared memory or its own sockets.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

LARGEST_TENSOR_BYTES = 8 << 20

STATS_FORMAT = ("fabwire-stats", 1)
# The network's name, then the device and words such as GDRDMA.
CONNECTION = re.compile(r" via NET/([^/\s]+)/(\S*)")
# The end of the plugin's start-up line, which says why GPUDirect is not offered.
GPU_DIRECT_OFF = re.compile(r"NET/fabwire: .*(GPUDirect (?:is )?off.*)")


@dataclass
class Evidence:
    """What one rank's files say, or what several ranks' say together."""

    problems: list[str] = field(default_factory=list)
    # NCCL's connections, by the name of the network that carries them.
    connections: Counter[str] = field(default_factory=Counter)
    # Those of them on which the NIC reads or writes GPU memory.
    gpu_direct_connections: Counter[str] = field(default_factory=Counter)
    # The plugin's own words, where it offered no GPUDirect.
    gpu_direct_refusals: Counter[str] = field(default_factory=Counter)
    sent: Counter[str] = field(default_factory=Counter)
    received: Counter[str] = field(default_factory=Counter)
    providers: Counter[str] = field(default_factory=Counter)

    def read_log(self, path: Path) -> None:
        try:
            log = path.read_text(errors="replace")
        except OSError as error:
            self.problems.append(f"NCCL wrote no log: {error}")
            return
        for network, details in CONNECTION.findall(log):
            self.connections[network] += 1
            self.gpu_direct_connections[network] += "GDRDMA" in details
        self.gpu_direct_refusals.update(GPU_DIRECT_OFF.findall(log))

    def read_stats(self, path: Path, eager_max_size: int) -> None:
        try:
            stats = json.loads(path.read_bytes())
            if (stats["format"], stats["version"]) != STATS_FORMAT:
                raise ValueError(f"it is {stats['format']} version {stats['version']}")
            if stats["eager_max_size"] != eager_max_size:
                self.problems.append(
                    f"the eager limit was {stats['eager_max_size']}, not {eager_max_size}"
                )
            self.sent.update(stats["counters"]["sent"])
            self.received.update(stats["counters"]["received"])
            self.providers[stats["provider"]] += 1
        except FileNotFoundError:
            self.problems.append(f"{path} was not written: did NCCL load the plugin?")
        except (OSError, ValueError, KeyError, TypeError) as error:
            self.problems.append(f"{path} is not a usable stats file: {error!r}")

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @staticmethod
    def combine(ranks: list[str]) -> "Evidence":
        """Adds up the `to_json` of each rank, in rank order."""
        total = Evidence()
        for rank, text in enumerate(ranks):
            fields = json.loads(text)
            total.problems += [f"rank {rank}: {problem}" for problem in fields.pop("problems")]
            for name, counts in fields.items():
                getattr(total, name).update(counts)
        return total

    def doubts(self, eager_max_size: int) -> list[str]:
        """Why a whole job's evidence is no proof.

        Single ranks are not judged: on a cluster, some talk only to their own host.
        """
        doubts = [
            f"NCCL made {count} connections via NET/{network}"
            for network, count in self.connections.items()
            if network != "fabwire"
        ]
        if not self.connections["fabwire"]:
            doubts.append("NCCL's log shows no connection via NET/fabwire")
        for side, counts in (("sent", self.sent), ("received", self.received)):
            carried = counts["eager_bytes"] + counts["rendezvous_bytes"]
            if carried < LARGEST_TENSOR_BYTES:
                doubts.append(f"fabwire {side} {carried} bytes, less than the largest tensor")
            if not counts["empty_messages"]:
                doubts.append(f"fabwire {side} no empty message")
            if eager_max_size and not counts["eager_bytes"]:
                # An empty message has no payload to read from the GPU or to copy into it.
                doubts.append(
                    f"fabwire {side} no payload eagerly with a limit of {eager_max_size}; "
                    f"its {counts['eager_messages']} eager messages were empty and prove nothing"
                )
            if not eager_max_size and counts["eager_messages"]:
                doubts.append(
                    f"fabwire {side} {counts['eager_messages']} eager messages "
                    f"with a limit of {eager_max_size}"
                )
        return doubts

    def summary(self) -> str:
        return (
            f"{self.connections['fabwire']} connections via NET/fabwire "
            f"on {', '.join(self.providers)}; sent {self.sent['eager_bytes']} bytes eagerly, "
            f"{self.sent['rendezvous_bytes']} by rendezvous, "
            f"and {self.sent['empty_messages']} empty messages"
        )

    def gpu_direct_summary(self) -> str:
        used, total = self.gpu_direct_connections["fabwire"], self.connections["fabwire"]
        if used:
            return f"NCCL used GPUDirect on {used} of {total} connections"
        cause = "NCCL declined it, as it does for a NIC far from the GPU; see NCCL_NET_GDR_LEVEL"
        if self.gpu_direct_refusals:
            cause = "the plugin says: " + "; ".join(self.gpu_direct_refusals)
        return f"NCCL did not use GPUDirect, so all data went through host memory; {cause}"
