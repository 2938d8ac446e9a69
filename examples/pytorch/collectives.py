"""One rank of one run: the collectives, each compared with its exact result.

check.py starts this in a new process for each eager limit, because NCCL and the plugin read
their settings once.
"""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from evidence import LARGEST_TENSOR_BYTES

# Elements of 4 bytes: empty, tiny, each side of the default eager limit, and many chunks.
COUNTS = (0, 1, 3, 2047, 2048, 2049, 100_003, LARGEST_TENSOR_BYTES // 4)


@dataclass(frozen=True)
class Rank:
    """This process's place in the job."""

    index: int
    world_size: int
    device: torch.device

    def pattern(self, count: int, source: int, destination: int = 0) -> torch.Tensor:
        """Values that differ by position, sender and receiver, and whose sums fit 32 bits."""
        values = torch.arange(count) * 31 + source * 1009 + destination * 101 + count
        return (values % 65521).to(self.device, torch.int32)

    def blank(self, count: int) -> torch.Tensor:
        """A receive buffer that holds no value of any pattern."""
        return torch.full((count,), -1, dtype=torch.int32, device=self.device)


# What arrived, and what should have.
Outcome = tuple[torch.Tensor, torch.Tensor]


def all_reduce(rank: Rank, count: int) -> Outcome:
    tensor = rank.pattern(count, rank.index)
    dist.all_reduce(tensor)
    expected = torch.zeros_like(tensor)
    for source in range(rank.world_size):
        expected += rank.pattern(count, source)
    return tensor, expected


def all_gather(rank: Rank, count: int) -> Outcome:
    parts = [rank.blank(count) for _ in range(rank.world_size)]
    dist.all_gather(parts, rank.pattern(count, rank.index))
    expected = [rank.pattern(count, source) for source in range(rank.world_size)]
    return torch.cat(parts), torch.cat(expected)


def all_to_all(rank: Rank, count: int) -> Outcome:
    """Uneven, as in a mixture of experts: a third of the pairs exchange nothing."""

    def piece(source: int, destination: int) -> torch.Tensor:
        empty = (source + 2 * destination + count) % 3 == 0
        return rank.pattern(0 if empty else count, source, destination)

    outgoing = [piece(rank.index, peer) for peer in range(rank.world_size)]
    expected = [piece(peer, rank.index) for peer in range(rank.world_size)]
    incoming_counts = [len(tensor) for tensor in expected]
    incoming = rank.blank(sum(incoming_counts))
    outgoing_counts = [len(tensor) for tensor in outgoing]
    dist.all_to_all_single(incoming, torch.cat(outgoing), incoming_counts, outgoing_counts)
    return incoming, torch.cat(expected)


def send_recv(rank: Rank, count: int) -> Outcome:
    """Around a ring, with an empty tensor on each side of the data."""
    following = (rank.index + 1) % rank.world_size
    preceding = (rank.index - 1) % rank.world_size
    received = []
    for length in (0, count, 0):
        received.append(rank.blank(length))
        operations = [
            dist.P2POp(dist.isend, rank.pattern(length, rank.index, following), following),
            dist.P2POp(dist.irecv, received[-1], preceding),
        ]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
    return torch.cat(received), rank.pattern(count, preceding, rank.index)


OPERATIONS: tuple[Callable[[Rank, int], Outcome], ...] = (
    all_reduce,
    all_gather,
    all_to_all,
    send_recv,
)


def difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Describes the first wrong element, if there is one."""
    wrong = (actual != expected).nonzero().flatten()
    if len(wrong) == 0:
        return None
    first = int(wrong[0])
    return (
        f"{len(wrong)} of {len(expected)} elements are wrong; "
        f"element {first} is {int(actual[first])}, not {int(expected[first])}"
    )


def run_all(rank: Rank) -> list[str]:
    """Returns the wrong results. It never stops early, which would leave the others waiting."""
    return [
        f"{operation.__name__} of {count} elements: {problem}"
        for operation in OPERATIONS
        for count in COUNTS
        if (problem := difference(*operation(rank, count)))
    ]


def choose_device(backend: str) -> torch.device:
    if backend == "gloo":
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend")
    parser.add_argument("run", help="keeps this run's keys apart in the job's store")
    parser.add_argument("timeout", type=int)
    arguments = parser.parse_args()

    timeout = timedelta(seconds=arguments.timeout)
    index, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rank = Rank(index, world_size, choose_device(arguments.backend))
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False, timeout=timeout
    )
    dist.init_process_group(
        arguments.backend,
        store=dist.PrefixStore(arguments.run, store),
        rank=index,
        world_size=world_size,
        timeout=timeout,
    )
    problems = run_all(rank)
    dist.barrier()
    dist.destroy_process_group()
    for problem in problems:
        print(f"rank {index}: {problem}", file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
