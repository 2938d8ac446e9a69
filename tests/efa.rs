//! libfabric's real `efa` provider, on the software device of tests/rigs.
//!
//! `scripts/dev test` and `scripts/dev test-efa` build the rig, name its folder in `TEST_RIGS`, and
//! choose the libfabric, `FABWIRE_PROVIDER`, the eager limit and the kind of device.

#[path = "support/ranks.rs"]
mod ranks;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use ranks::{FABWIRE, QUICK, json, run};

fn rig(program: &str) -> PathBuf {
    let folder = env::var_os("TEST_RIGS").expect("run this with `scripts/dev test-efa`");
    PathBuf::from(folder).join(program)
}

/// Cargo puts the library beside a test.
fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libfabwire.so")
}

fn provider() -> String {
    env::var("FABWIRE_PROVIDER").expect("the leg names its provider")
}

/// Runs `program` on a fabric of its own. The leg's provider is named only if fabwire should not
/// choose it unasked.
fn on_device(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(rig("softefa-run"));
    command.arg(program);
    if provider() == "efa-direct" || fabwire::libfabric_version() < (2, 4) {
        command.env_remove("FABWIRE_PROVIDER");
    }
    command
}

fn fabwire(arguments: &str) -> Command {
    let mut command = on_device(FABWIRE);
    command.args(arguments.split_whitespace());
    command
}

mod command {
    use super::*;

    #[test]
    fn check_passes_every_case() {
        let ended = run(&mut fabwire("check --json"));
        assert!(ended.status.success(), "{}{}", ended.stdout, ended.stderr);
        let report = json(&ended.stdout);
        let device = report["plugin"]["device"].as_str().unwrap();
        assert!(device.ends_with(&format!("@{}", provider())), "{device}");
        assert_eq!(report["skipped"], 0, "{report:#}");
    }

    #[test]
    fn a_job_gets_the_providers_variables() {
        let mut command = fabwire("run printenv FI_EFA_FORK_SAFE");
        let printed = run(command.env_remove("FI_EFA_FORK_SAFE")).output();
        assert_eq!(printed.trim(), "1");
    }

    /// 64 KiB is more than efa-direct can send, which the bare baseline has to respect.
    #[test]
    fn bench_measures_eager_on_and_off() {
        let arguments = format!("bench {QUICK} --sizes 0,8k,64k");
        let report = json(&run(&mut fabwire(&arguments)).output());
        assert_eq!(report["setup"]["provider"], provider());
        let rows = report["results"].as_array().unwrap();
        assert_eq!(rows.len(), 3 * 3);
        let is_limited = provider() == "efa-direct";
        for row in rows {
            let has_bare = !is_limited || row["size"] != 64 << 10;
            let measurements = row["measurements"].as_array().unwrap();
            assert_eq!(measurements.len(), 2 + usize::from(has_bare), "{row:#}");
        }

        let folder = tempfile::tempdir().unwrap();
        let mut bench =
            fabwire("bench --rounds 1 --iterations 16 --pattern stream --sizes 8,64k --plot");
        let tables = run(bench.arg(folder.path().join("plot.svg"))).output();
        assert_eq!(tables.contains("bare is left out"), is_limited, "{tables}");
    }

    /// The provider opens a fabric of shm beside its own, which must not pass for a plugin's choice.
    #[test]
    fn bench_names_the_provider_of_each_contender() {
        let mut bench = fabwire(&format!(
            "bench {QUICK} --pattern pingpong --sizes 8 --plugin"
        ));
        let report = json(&run(bench.arg(library())).output());
        assert_eq!(report["setup"]["provider"], provider());
        let contenders = report["contenders"].as_array().unwrap();
        assert!(contenders.len() > 2, "{report:#}");
        for contender in contenders {
            assert_eq!(contender["provider"], provider(), "{report:#}");
        }
    }

    #[test]
    fn an_endpoint_registers_at_most_24_mib() {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let mut check = fabwire("check --case self-connect");
        run(check.env("SOFTEFA_TRACE", trace.path())).output();

        // Each line is a process id, an operation and its fields. One process runs at a time.
        let (mut endpoints, mut registered, mut most) = (0, 0, 0);
        for line in fs::read_to_string(trace.path()).unwrap().lines() {
            let words: Vec<_> = line.split(' ').collect();
            let bytes = || words[2].strip_prefix("bytes=")?.parse::<u64>().ok();
            match words[1] {
                "create_qp" => endpoints += 1,
                "destroy_qp" => endpoints -= 1,
                "reg_mr" => registered += bytes().unwrap(),
                "dereg_mr" => registered -= bytes().unwrap(),
                "send" => most = most.max(registered / endpoints),
                _ => {}
            }
        }
        assert!((1..=24 << 20).contains(&most), "{most} bytes");
    }
}

mod gpu_direct {
    use super::*;

    /// No libfabric of the test matrix has CUDA, so this is about the reason.
    #[test]
    fn info_and_the_start_up_line_say_why_it_is_off() {
        let report = json(&run(&mut fabwire("info --json")).output());
        assert_eq!(report["gpu_direct"]["on"], false);
        let reason = report["gpu_direct"]["reason"].as_str().unwrap();
        assert!(reason.contains("CUDA"), "{reason}");
        let log = plugin_log(&[]);
        assert!(log.contains(&format!("GPUDirect off ({reason})")), "{log}");
    }

    #[test]
    fn forcing_ll128_gets_a_warning_where_writes_have_no_order() {
        for (generation, in_order, cause) in [
            ("p5", "1", None),
            ("p5", "0", Some("promises no order")),
            ("p4d", "1", Some("emulates writes")),
        ] {
            let log = plugin_log(&[
                ("NCCL_PROTO", "LL128"),
                ("FABWIRE_PROVIDER", "efa"),
                ("SOFTEFA_GENERATION", generation),
                ("SOFTEFA_IN_ORDER", in_order),
            ]);
            let warning = log.lines().find(|line| line.contains("allows LL128"));
            assert_eq!(warning.is_some(), cause.is_some(), "{log}");
            assert!(warning.unwrap_or("").contains(cause.unwrap_or("")), "{log}");
        }
    }

    fn plugin_log(settings: &[(&str, &str)]) -> String {
        let mut check = fabwire("check --case self-connect");
        let ended = run(check
            .env("NCCL_DEBUG", "INFO")
            .envs(settings.iter().copied()));
        assert!(ended.status.success(), "{}{}", ended.stdout, ended.stderr);
        ended.stderr
    }
}

#[test]
fn a_traffic_class_reaches_the_nic_or_gets_a_warning() {
    const LOW_LATENCY: &str = "level=8";
    let obeys = fabwire::libfabric_version() >= (2, 0);
    for (class, is_low_latency, warns) in [
        (None, false, false),
        (Some("1"), obeys, !obeys),
        (Some("106"), false, true),
    ] {
        let trace = tempfile::NamedTempFile::new().unwrap();
        let mut command = on_device(rig("traffic_class"));
        command.arg(library()).args(class);
        let ended = run(command.env("SOFTEFA_TRACE", trace.path()));
        let (log, trace) = (ended.stderr, fs::read_to_string(trace.path()).unwrap());
        assert!(ended.status.success(), "{}{log}", ended.stdout);
        assert_eq!(trace.contains(LOW_LATENCY), is_low_latency, "{trace}");
        assert_eq!(log.contains("is ignored: "), warns, "{log}");
    }
}

mod empty {
    use super::*;

    #[test]
    fn the_provider_refuses_an_empty_receive_in_its_zero_copy_mode() {
        let output = run(&mut on_device(rig("empty_receive"))).output();
        let refused: Vec<_> = output
            .lines()
            .filter(|line| !line.ends_with("Success"))
            .collect();
        let both = [
            "short messages, shm on, length 0: Invalid argument",
            "short messages, shm off, length 0: Invalid argument",
        ];
        let expected = match fabwire::libfabric_version() {
            (1, 22) => &both[..],
            (2, 0) => &both[1..],
            _ => &[],
        };
        assert_eq!(refused, expected);
        assert_eq!(output.lines().count(), 6);
    }

    /// The lengths of the receives that a command posts, from libfabric's own trace of its calls.
    /// The device cannot tell: outside the zero-copy mode it sees only the provider's buffers.
    fn receive_lengths(mut command: Command) -> Vec<usize> {
        command.envs([("FI_HOOK", "trace"), ("FI_LOG_LEVEL", "trace")]);
        let ended = run(&mut command);
        assert!(ended.status.success(), "{}{}", ended.stdout, ended.stderr);
        let is_receive =
            |line: &&str| line.contains(":trace_recv") || line.contains(":trace_trecv");
        let length = |line: &str| line.split_once(" len ")?.1.split(' ').next()?.parse().ok();
        let receives = ended.stderr.lines().filter(is_receive);
        receives.map(|line| length(line).expect(line)).collect()
    }

    #[test]
    fn with_eager_off_empty_messages_arrive_and_no_empty_receive_is_posted() {
        let mut control = on_device(rig("empty_receive"));
        // Traced, the provider cannot open its shm endpoint. fabwire does without one anyway.
        control.env("FI_EFA_ENABLE_SHM_TRANSFER", "0");
        assert!(
            receive_lengths(control).contains(&0),
            "the trace hides empty receives"
        );

        let mut check = fabwire("check --case empty");
        // NCCL_DEBUG makes `check` pass on what its ranks print.
        check.envs([("FABWIRE_EAGER_MAX_SIZE", "0"), ("NCCL_DEBUG", "INFO")]);
        let lengths = receive_lengths(check);
        assert!(!lengths.is_empty() && !lengths.contains(&0), "{lengths:?}");
    }
}

/// The cases of tests/rigs/efa/survival.c.
mod survival {
    use super::*;

    type Settings = &'static [(&'static str, &'static str)];

    /// Only the NIC's "no such queue pair" can end a wait.
    const NO_TIMEOUT: Settings = &[("FABWIRE_PEER_TIMEOUT", "off")];
    const TIMEOUT: Settings = &[("FABWIRE_PEER_TIMEOUT", "2s")];
    /// The peer's host is gone too, and the device gives up on it only after we have.
    const SILENT_HOST: Settings = &[TIMEOUT[0], ("SOFTEFA_SILENCE_MS", "3000")];

    fn survive(case: &str, settings: Settings) {
        let mut command = on_device(rig("survival"));
        command.arg(library());
        run(command.arg(case).envs(settings.iter().copied())).output();
    }

    #[test]
    fn a_killed_peer_is_named_with_no_timeout_and_other_links_go_on() {
        survive("bystander", NO_TIMEOUT);
    }

    #[test]
    fn a_crashed_host_is_named_and_other_links_go_on() {
        survive("bystander", SILENT_HOST);
    }

    #[test]
    fn a_peer_that_was_given_up_on_connects_again() {
        survive("reconnect", TIMEOUT);
    }

    #[test]
    fn a_peer_that_was_given_up_on_connects_again_at_once() {
        survive("reconnect-at-once", TIMEOUT);
    }

    #[test]
    fn a_peer_may_die_while_it_connects() {
        // A delayed first packet would die with its sender.
        survive("dies-connecting", &[("SOFTEFA_JITTER_US", "0")]);
    }

    #[test]
    fn a_receive_from_a_frozen_peer_can_be_aborted() {
        survive("abort-frozen", TIMEOUT);
    }

    #[test]
    fn the_first_write_may_meet_a_dead_peer() {
        survive("first-write-to-dead", NO_TIMEOUT);
    }

    #[test]
    fn finalize_returns_after_a_connect_to_a_frozen_listener() {
        survive("frozen-listener", TIMEOUT);
    }

    #[test]
    fn a_rank_outlives_a_killed_peer() {
        survive("outlive-peer", NO_TIMEOUT);
    }

    #[test]
    fn a_rank_outlives_the_packets_that_it_sent_to_a_crashed_host() {
        survive("outlive-peer", SILENT_HOST);
    }

    /// Hosts with libfabric 2.0 and 2.6 choose `efa` and `efa-direct`, which have equal addresses.
    #[test]
    fn ends_on_different_providers_each_name_both() {
        let ours = provider();
        let theirs = if ours == "efa-direct" { "efa" } else { "shm" };
        let mut command = on_device(rig("survival"));
        command.arg(library()).arg("other-provider");
        let ended = run(command.env("PEER_PROVIDER", theirs));
        assert!(ended.status.success(), "{}{}", ended.stdout, ended.stderr);
        for [peer, own] in [[theirs, &ours], [&ours, theirs]] {
            let words = format!("which uses `{peer}`, while this process uses `{own}`");
            assert!(ended.stderr.contains(&words), "{}", ended.stderr);
        }
    }
}
