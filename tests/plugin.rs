//! The NCCL plugin, through its C client and the cases of `fabwire check`.
//!
//! `FABWIRE_*` variables reach the plugin, so one build can be tested on many providers.

#![cfg(feature = "cli")]

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

use fabwire::internal::StatsFile;
use serde_json::Value;
use tempfile::TempDir;

const FABWIRE: &str = env!("CARGO_BIN_EXE_fabwire");

/// Cargo builds every crate type of the library for a test, and puts them beside it.
fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libfabwire.so")
}

fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{stdout}{stderr}",
        output.status
    );
    output
}

/// Compiles a file of tests/plugin.
fn compile(source: &str, folder: &TempDir, flags: &[&str]) -> PathBuf {
    let program = folder.path().join(source).with_extension("out");
    succeed(
        Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(["-Wall", "-Wextra", "-Werror", "-Iffi"])
            .args(flags)
            .arg(Path::new("tests/plugin").join(source))
            .args(["-ldl", "-o"])
            .arg(&program),
    );
    program
}

fn check(cases: &str) -> Command {
    check_with(FABWIRE.as_ref(), cases)
}

fn check_with(executable: &Path, cases: &str) -> Command {
    let mut command = Command::new(executable);
    command.args(["check", "--json", "--case", cases]);
    command
}

fn report(output: &Output) -> Value {
    let report: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|cause| panic!("{cause}: {}", text(&output.stderr)));
    assert_eq!(
        (&report["format"], &report["version"]),
        (&"fabwire-check".into(), &1.into())
    );
    report
}

/// Expects every case to pass, and returns their details.
fn pass(command: &mut Command) -> Vec<String> {
    let report = report(&succeed(command));
    assert_eq!(report["skipped"], 0, "{report:#}");
    let cases = report["cases"].as_array().unwrap().iter();
    cases
        .map(|case| case["detail"].as_str().unwrap().into())
        .collect()
}

fn assert_names(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in: {text}");
    }
}

#[test]
fn a_c_client_moves_data_through_every_version() {
    let folder = folder();
    let output = succeed(Command::new(compile("client.c", &folder, &[])).arg(library()));
    assert_eq!(text(&output.stdout).matches(" passed: ").count(), 2 * 7);
}

#[test]
fn matrix_data_arrives_on_the_libfabric_and_provider_that_were_asked_for() {
    let output = succeed(check("sizes,empty,groups").env("NCCL_DEBUG", "INFO"));
    let report = report(&output);
    assert_eq!(report["passed"], 3);
    assert_eq!(report["plugin"]["name"], "fabwire");
    let (major, minor) = fabwire::libfabric_version();
    let version = env::var("TEST_LIBFABRIC_VERSION").unwrap_or(format!("{major}.{minor}"));
    let provider = env::var("FABWIRE_PROVIDER").unwrap_or_default();
    let expected = [
        &format!("libfabric {version},")[..],
        &format!("provider {provider}"),
    ];
    assert_names(&text(&output.stderr), &expected);
}

#[test]
fn matrix_an_oversize_send_is_an_error_that_names_both_sizes() {
    let details = pass(&mut check("oversize"));
    assert_names(
        &details[0],
        &["ncclInvalidUsage", "17 bytes", "100000 bytes", "16 bytes"],
    );
}

#[test]
fn connections_are_made_in_any_order() {
    pass(&mut check(
        "properties,connect-order,self-connect,fused-device,abandoned-connect",
    ));
}

#[test]
fn a_bad_handle_is_a_prompt_error() {
    let details = pass(&mut check("stale-handle,damaged-handle"));
    assert_names(&details[0], &["ncclRemoteError", "stale"]);
    assert_names(&details[1], &["ncclInvalidUsage", "zeroes"]);
}

#[test]
fn traffic_stays_in_order_with_eager_on_and_off() {
    pass(&mut check("exchange,stream,registrations,threads"));
    pass(check("exchange,stream,empty").env("FABWIRE_EAGER_MAX_SIZE", "0"));
}

#[test]
fn a_killed_peer_is_named_and_a_failure_is_logged_once() {
    for detail in pass(&mut check(
        "killed-sender,killed-receiver,killed-listener,stopped-sender",
    )) {
        assert_names(&detail, &["ncclRemoteError", "peer", "pid"]);
    }
    pass(&mut check("repeated-failure"));
}

#[test]
fn an_aborted_receive_leaves_its_memory_and_other_communicators_alone() {
    pass(&mut check(
        "abort-receive,abort-receive-stopped,abort-receive-killed",
    ));
}

#[test]
fn an_aborted_send_delivers_no_wrong_data() {
    pass(&mut check(
        "abort-send,abort-send-stopped,abort-send-killed",
    ));
}

#[test]
fn nothing_is_left_behind() {
    pass(&mut check("finalize,reload,exit-unfinalized,fork"));
}

#[test]
fn a_done_send_outlives_its_sender() {
    pass(&mut check("exit-after-send,exit-after-large-send"));
}

#[test]
fn without_contexts_each_service_thread_has_its_own_engine() {
    pass(check("abort-receive-stopped,threads,abandoned-connect,reload").args(["--abi", "8"]));
}

#[test]
fn an_executable_without_the_library_checks_the_plugin_linked_into_it() {
    let folder = folder();
    let alone = folder.path().join("fabwire");
    // A copy could not be run while another test's fork has it open for writing.
    fs::hard_link(FABWIRE, &alone).unwrap();
    pass(&mut check_with(&alone, "groups,repeated-failure"));
}

/// Runs `case`, and reads the stats files of its ranks.
fn stats_of(case: &str, abi: &str) -> Vec<StatsFile> {
    let folder = folder();
    pass(
        check(case)
            .args(["--abi", abi])
            .env("FABWIRE_STATS_FILE", folder.path().join("%h.%p.json"))
            .env("FABWIRE_EAGER_MAX_SIZE", "4k"),
    );
    let read = |entry: std::io::Result<fs::DirEntry>| {
        let path = entry.unwrap().path();
        let file = StatsFile::read(&path).unwrap();
        assert!(path.ends_with(format!("{}.{}.json", file.host, file.pid)));
        file
    };
    let files = fs::read_dir(folder.path()).unwrap().map(read);
    files
        .filter(|file| file.counters.packets_sent > 0)
        .collect()
}

#[test]
fn the_stats_file_is_written_at_exit() {
    let files = stats_of("exit-unfinalized", "12");
    assert_eq!(files.len(), 2);
    for file in files {
        assert_eq!(file.eager_max_size, 4096);
        assert_eq!(file.counters.received.rendezvous_bytes, 128 << 10);
    }
}

#[test]
fn the_stats_file_counts_closed_engines() {
    for abi in ["8", "12"] {
        // Eleven engines in turn, each carrying messages of 8, 0, 131072 and 1000 bytes.
        let [file] = &stats_of("reload", abi)[..] else {
            panic!("one rank writes one file");
        };
        assert_eq!(file.counters.sent.eager_messages, 33);
        let classes = file.size_classes.iter();
        let sends: Vec<_> = classes.map(|it| (it.max_size, it.counts.sends)).collect();
        assert_eq!(sends, [(0, 11), (8, 11), (1024, 11), (128 << 10, 11)]);
    }
}

#[test]
fn the_cases_catch_a_faulty_plugin() {
    let folder = folder();
    let plugin = compile("faulty_plugin.c", &folder, &["-shared", "-fPIC"]);
    let run = |fault: &str, case: &str| {
        let mut command = check(case);
        command.arg("--plugin").arg(&plugin);
        command
            .env("TEST_REAL_PLUGIN", library())
            .env("TEST_FAULT", fault);
        if fault == "hides-errors" {
            command.args(["--timeout", "5s"]);
        }
        let output = command.output().unwrap();
        assert_eq!(
            output.status.code(),
            Some(1),
            "{fault}: {}",
            text(&output.stdout)
        );
        output
    };
    for (fault, case, result, detail) in [
        ("corrupts", "sizes", "fail", "wrong byte at offset 1000"),
        ("truncates", "oversize", "fail", "reported as 16 bytes"),
        ("overruns", "oversize", "fail", "past the buffer"),
        ("crashes", "empty", "crash", "SIGSEGV"),
        ("hides-errors", "killed-sender", "hang", "at the deadline"),
        ("chatters", "repeated-failure", "fail", "logged 1002 times"),
        (
            "writes-late",
            "abort-receive",
            "fail",
            "written after deregMr",
        ),
        ("leaks", "reload", "fail", "10 descriptors"),
    ] {
        let outcome = &report(&run(fault, case))["cases"][0];
        assert_eq!(outcome["result"], result, "{fault}: {outcome}");
        assert_names(outcome["detail"].as_str().unwrap(), &[detail]);
    }
    assert_names(
        &text(&run("lacks-finalize", "init").stderr),
        &["null pointer"],
    );
}

#[test]
fn what_keeps_a_plugin_from_starting_is_named() {
    let refusal = |command: &mut Command| {
        let output = command.output().unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        text(&output.stderr)
    };
    let with_plugin = |path| refusal(check("init").args(["--plugin", path]));
    assert_names(&with_plugin("./absent.so"), &["absent.so", "No such file"]);
    assert_names(
        &with_plugin("libc.so.6"),
        &["exports none of ncclNetPlugin_v6"],
    );
    let error = refusal(check("init").env("FABWIRE_PROVIDER", "pigeon"));
    assert_names(&error, &["ncclInvalidUsage", "pigeon", "tcp"]);
}
