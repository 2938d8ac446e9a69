"""The example must fail when it should. The log lines here are made up, not recorded."""

import json
import tempfile
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import check
import collectives
from evidence import LARGEST_TENSOR_BYTES, Evidence

# The plugin's own tests keep this file in step with what it writes.
FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/stats-v1.json"


def log(network: str) -> str:
    return "".join(
        f"node:71:80 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [{side}] via NET/{network}/0{rest}\n"
        for side, rest in (("send", ""), ("receive", "/GDRDMA/Shared"))
    )


def stats(limit: int, **changes: int) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(FIXTURE.read_text())
    document["eager_max_size"] = limit
    counts = {
        "eager_messages": 9 if limit else 0,
        "eager_bytes": 40 if limit else 0,
        "rendezvous_bytes": LARGEST_TENSOR_BYTES,
        "empty_messages": 4,
    } | changes
    for side in ("sent", "received"):
        known = document["counters"][side]
        assert counts.keys() <= known.keys()
        known.update(counts)
    return document


def judge(limit: int, *ranks: tuple[str | None, object]) -> tuple[bool, str]:
    """The verdict on ranks that left these logs and stats files; None is a missing file."""
    texts = []
    for log_text, document in ranks:
        with tempfile.TemporaryDirectory() as folder:
            log_path, stats_path = Path(folder, "nccl.log"), Path(folder, "stats.json")
            if log_text is not None:
                log_path.write_text(log_text)
            if document is not None:
                stats_path.write_text(json.dumps(document))
            evidence = Evidence()
            evidence.read_log(log_path)
            evidence.read_stats(stats_path, limit)
        texts.append(evidence.to_json())
    return check.verdict(Evidence.combine(texts), "nccl", limit)


class Proof(unittest.TestCase):
    def test_traffic_through_fabwire_passes_with_eager_on_and_off(self) -> None:
        for limit in check.EAGER_LIMITS:
            passed, text = judge(limit, *[(log("fabwire"), stats(limit))] * 2)
            self.assertTrue(passed, text)
            self.assertIn("4 connections via NET/fabwire on tcp", text)

    def test_a_rank_that_talks_only_to_its_own_host_is_no_failure(self) -> None:
        idle = ("Channel 00/0 : 1[1] -> 0[0] via P2P/CUMEM", stats(0, rendezvous_bytes=0))
        passed, text = judge(0, (log("fabwire"), stats(0)), idle)
        self.assertTrue(passed, text)

    def test_it_says_whether_nccl_used_gpu_direct_and_why_not(self) -> None:
        staged = log("fabwire").replace("/GDRDMA", "")
        refused = "NCCL INFO NET/fabwire: version 0.1.0, provider tcp, GPUDirect off: no CUDA\n"
        for log_text, words in [
            (log("fabwire"), "used GPUDirect on 1 of 2 connections"),
            (log("fabwire").replace("/Shared", "(PCI)"), "used GPUDirect on 1 of 2"),
            (staged, "host memory; NCCL declined it"),
            (refused + staged, "host memory; the plugin says: GPUDirect off: no CUDA"),
        ]:
            passed, text = judge(0, (log_text, stats(0)))
            self.assertTrue(passed, text)
            self.assertIn(words, text)

    def test_each_gap_in_the_proof_fails_with_its_cause(self) -> None:
        good = log("fabwire")
        cases: list[tuple[int, str | None, object, str]] = [
            (0, good + log("Socket"), stats(0), "2 connections via NET/Socket"),
            (0, "via SHM/direct/direct", stats(0), "no connection via NET/fabwire"),
            (0, None, stats(0), "rank 0: NCCL wrote no log"),
            (0, good, None, "did NCCL load the plugin?"),
            (0, good, [], "stats.json is not a usable stats file"),
            (0, good, stats(0) | {"version": 2}, "fabwire-stats version 2"),
            (0, good, stats(8192), "the eager limit was 8192, not 0"),
            (0, good, stats(0, eager_messages=1), "1 eager messages with a limit of 0"),
            (8192, good, stats(8192, eager_bytes=0), "9 eager messages were empty"),
            (0, good, stats(0, rendezvous_bytes=64), "sent 64 bytes"),
            (0, good, stats(0, empty_messages=0), "no empty message"),
        ]
        for limit, log_text, document, cause in cases:
            with self.subTest(cause):
                passed, text = judge(limit, (log_text, document))
                self.assertFalse(passed)
                self.assertIn(cause, text)


class Results(unittest.TestCase):
    def test_a_transport_that_moves_nothing_fails_every_operation(self) -> None:
        rank = collectives.Rank(0, 2, torch.device("cpu"))
        with mock.patch("collectives.dist"), mock.patch("collectives.COUNTS", (2048,)):
            problems = collectives.run_all(rank)
        failed = [problem.split()[0] for problem in problems]
        self.assertEqual(failed, ["all_reduce", "all_gather", "all_to_all", "send_recv"])

    def test_one_wrong_element_is_named(self) -> None:
        problem = collectives.difference(torch.tensor([4, 5, 7]), torch.tensor([4, 5, 6]))
        self.assertEqual(problem, "1 of 3 elements are wrong; element 2 is 7, not 6")


class Environment(unittest.TestCase):
    def test_ranks_on_one_machine_pose_as_hosts_and_stay_on_loopback(self) -> None:
        given = {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "NCCL_NET": "Socket"}
        given |= {"FABWIRE_PROVIDER": "", "NCCL_NET_PLUGIN": ""}
        variables = check.worker_environment(given, [check.HERE, check.HERE / "missing"])
        self.assertEqual(variables["NCCL_HOSTID"], "rank1")
        self.assertEqual(variables["NCCL_NET"], "fabwire")
        self.assertEqual(variables["NCCL_NET_PLUGIN"], "fabwire")
        self.assertEqual(variables["FABWIRE_DEVICES"], "lo")
        self.assertEqual(variables["LD_LIBRARY_PATH"], str(check.HERE))

    def test_a_cluster_keeps_its_topology_and_its_plugin(self) -> None:
        given = {"RANK": "1", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "NCCL_NET_PLUGIN": "/p"}
        variables = check.worker_environment(given, [])
        self.assertEqual(variables["NCCL_NET_PLUGIN"], "/p")
        self.assertFalse(
            variables.keys() & {"NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "FABWIRE_DEVICES"}
        )
