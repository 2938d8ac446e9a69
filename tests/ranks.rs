//! Jobs of several processes that need no launcher to be installed: `fabwire bootstrap`,
//! `--listen`, and ranks that the command starts itself.

#[path = "support/ranks.rs"]
mod ranks;

use std::process::Command;
use std::time::Instant;

use ranks::{
    DEADLINE, FABWIRE, Process, QUICK, children, fabwire, json, on_loopback, output_of_rank_zero,
    run, serve,
};

const ENDLESS: &str = "bench --pattern allreduce --sizes 8 --iterations 1000000000";

fn server(members: &str) -> (Process, String) {
    serve(&mut fabwire(&format!(
        "bootstrap serve {members} --bootstrap 127.0.0.1:0"
    )))
}

#[test]
fn members_are_set_added_and_removed_from_the_command_line() {
    let (_server, address) = server("first");
    let change = |words| run(fabwire(words).env("FABWIRE_BOOTSTRAP", &address));
    assert_eq!(
        change("bootstrap set a,b=host --job other").output(),
        "job other: rendezvous id 1, world size 2\n  rank 0: a\n  rank 1: b=host\n"
    );
    change("bootstrap add second").output();
    assert_eq!(
        change("bootstrap remove first").output(),
        "job default: rendezvous id 3, world size 1\n  rank 0: second\n"
    );
    change("bootstrap remove first").assert_failed("unknown member \"first\"");
    change("bootstrap clear").output();
    assert_eq!(
        change("bootstrap members").output(),
        "job default: rendezvous id 4, world size 0\n"
    );
}

#[test]
fn a_server_for_other_hosts_does_not_start_without_a_token() {
    run(&mut fabwire("bootstrap --bootstrap 0.0.0.0:0")).assert_failed("needs a token");
}

#[test]
fn members_run_the_bench_and_the_first_reports() {
    let (_server, address) = server("a b c");
    let bench = format!("bench --pattern alltoall --sizes 8 {QUICK} --bootstrap {address}");
    let start = |name| Process::start(fabwire(&bench).args(["--member", name]));
    let report = json(&output_of_rank_zero(["a", "b", "c"].map(start)));
    assert_eq!(report["setup"]["ranks"], 3);
}

#[test]
fn the_command_that_listen_prints_joins_from_another_terminal() {
    let bench = format!("bench --listen 127.0.0.1 --pattern pingpong --sizes 8 {QUICK}");
    let first = Process::start(&mut fabwire(&bench));
    let printed = first.stderr.find("fabwire bench");
    let folder = std::path::Path::new(FABWIRE).parent().unwrap();
    let paste = |line: &str| {
        let mut shell = on_loopback("/bin/sh");
        Process::start(shell.args(["-c", line]).env("PATH", folder))
    };
    let stranger = paste(&printed.replace("TOKEN=", "TOKEN=wrong"));
    stranger.end().assert_failed("refused the token");

    let report = json(&output_of_rank_zero([first, paste(&printed)]));
    assert_eq!(report["results"][0]["size"], 8);
}

#[test]
fn options_that_cannot_form_a_job_are_explained() {
    let (_server, address) = server("");
    let bench = |options: &str| fabwire(&format!("bench --pattern allreduce {options}"));
    run(&mut bench("--ranks 1")).assert_failed("at least two ranks");
    run(&mut bench(&format!("--bootstrap {address}"))).assert_failed("needs a launcher");
    let alone = format!("--bootstrap {address} --rank 1 --ranks 3 --join-timeout 10ms");
    run(&mut bench(&alone)).assert_failed("missing ranks: 0, 2");

    let launched = [
        ("RANK", "0"),
        ("WORLD_SIZE", "2"),
        ("LOCAL_WORLD_SIZE", "2"),
    ];
    run(bench("--ranks 3").envs(launched)).assert_failed("the launcher started 2");

    let differing = ["0 --sizes 8", "1 --sizes 9"].map(|options| {
        let options = format!("--bootstrap {address} --ranks 2 --rank {options}");
        Process::start(&mut bench(&options))
    });
    for rank in differing {
        rank.end().assert_failed("ranks 0 and 1 differ");
    }
}

#[test]
fn copies_do_not_repeat_a_warning_or_a_bad_option() {
    let bench = format!("bench --pattern alltoall --ranks 2 --sizes 8 {QUICK}");
    let warned = run(fabwire(&bench).env("FABWIRE_RAIL", "2"));
    assert_eq!(warned.stderr.lines().count(), 1, "{}", warned.stderr);
    warned.output();

    let refused = run(fabwire(&bench).args(["--provider", "nonesuch"]));
    assert_eq!(refused.stderr.matches("fabwire: error").count(), 1);
    refused.assert_failed("nonesuch");
}

/// Starts a bench of three ranks that never ends, and returns it with its copies' ids.
fn bench_with_copies() -> (Process, Vec<u32>) {
    let bench = Process::start(fabwire(ENDLESS).args(["--ranks", "3"]));
    let deadline = Instant::now() + DEADLINE;
    loop {
        // Its workers come after the copies.
        let ids = children(bench.id());
        if ids.len() >= 2 {
            return (bench, ids);
        }
        if Instant::now() > deadline {
            panic!("the copies did not start: {}", bench.end().stderr);
        }
        std::thread::yield_now();
    }
}

#[test]
fn copies_end_with_their_killed_parent() {
    let (mut bench, _) = bench_with_copies();
    bench.kill();
    // The copies share its standard error, so this returns only once they are gone.
    assert_eq!(bench.end().status.code(), None);
}

#[test]
fn a_killed_copy_fails_the_run() {
    let (bench, copies) = bench_with_copies();
    let kill = format!("kill -KILL {}", copies[1]);
    run(Command::new("/bin/sh").args(["-c", &kill])).output();
    bench.end().assert_failed("rank 2");
}
