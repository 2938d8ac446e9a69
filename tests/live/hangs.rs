//! Jobs that hang, and what their logs, their timeouts and `fabwire status` say of it.

use std::path::Path;

use fabwire::ErrorKind;
use serde_json::{Value, json};

use crate::comms::{self, End, pass_handle};
use crate::processes::{Line, Peer, pair, roles, until};
use crate::traffic::*;
use crate::{SHORT, assert_holds, launch, ranks, status};

/// Starts three ranks of the plugin. Rank N posts a receive from rank N + 1, but for `absent`.
fn start_ring(folder: &Path, absent: Option<usize>, variables: &[(&str, &str)]) -> [Peer; 3] {
    let ring = [0, 1, 2].map(|rank| launch(rank, &folder.join("%r.json"), variables));
    (0..3).for_each(|rank| ring[rank].say(rank));
    (0..3).for_each(|rank| pass_handle(&ring[rank], &ring[(rank + 1) % 3]));
    (0..3).for_each(|rank| ring[rank].say(Some(rank) != absent));
    ring
}

fn join_ring(line: Line) {
    let net = comms::init();
    let (from_next, _to_previous) = match line.hear::<usize>() {
        0 => (End::accept(&net, &line), End::connect(&net, &line)),
        _ => {
            let to_previous = End::connect(&net, &line);
            (End::accept(&net, &line), to_previous)
        }
    };
    let _posted = line.hear::<bool>().then(|| from_next.receive(64, 7));
    loop {
        line.meet("log");
        line.say(json!([comms::warnings().count, comms::warnings().latest]));
    }
}

fn report_once(folder: &Path, is_ready: impl Fn(&Value) -> bool) -> Value {
    let mut report = Value::Null;
    until("the files show it", || {
        report = ranks::json(&status(folder, "--json").output());
        is_ready(&report)
    });
    report
}

#[test]
fn with_default_settings_the_files_of_a_killed_job_name_the_rank_that_all_waited_for() {
    let main = || {
        let folder = tempfile::tempdir().unwrap();
        let mut ring = start_ring(folder.path(), Some(2), &[("WORLD_SIZE", "4")]);
        let report = report_once(folder.path(), |it| it["chain_ends"][0]["waiters"] == 2);
        ring.iter_mut().for_each(Peer::kill);

        let end = &report["chain_ends"][0];
        assert_eq!(
            (&end["rank"], &end["pid"]),
            (&json!(2), &json!(ring[2].pid()))
        );
        assert_eq!(
            (&report["cycles"], &report["missing_ranks"]),
            (&json!([]), &json!([3]))
        );
        let request = &report["waits"][0]["request"];
        for (field, value) in [
            ("direction", json!("receive")),
            ("tag", json!(7)),
            ("size", json!(64)),
        ] {
            assert_eq!(request[field], value);
        }
        let name = format!(
            "rank 2 on {} (pid {})",
            end["host"].as_str().unwrap(),
            end["pid"]
        );
        let parts = [
            &*format!("End of the chain: {name}"),
            &format!("{name} is alive and has not sent"),
        ];
        assert_holds(&status(folder.path(), "").output(), &parts);
        let metrics = status(folder.path(), "--prometheus").output();
        let line = metrics
            .lines()
            .find(|it| it.starts_with("fabwire_chain_waiters"));
        assert_holds(line.unwrap(), &["rank=\"2\"", "} 2"]);
    };
    roles(main, join_ring);
}

#[test]
fn a_cycle_is_named_until_one_of_its_ranks_freezes() {
    let main = || {
        let folder = tempfile::tempdir().unwrap();
        let variables = [
            ("FABWIRE_STATS_INTERVAL", "100ms"),
            ("FABWIRE_STALL_WARNING", "200ms"),
        ];
        let mut ring = start_ring(folder.path(), None, &variables);
        let report = report_once(folder.path(), |it| it["cycles"] != json!([]));
        let members = report["cycles"][0]["members"].as_array().unwrap();
        assert_eq!(
            Vec::from_iter(members.iter().map(|it| &it["rank"])),
            [0, 1, 2]
        );
        assert_holds(
            &status(folder.path(), "").output(),
            &["Cycle: 3 processes wait"],
        );
        ring[0].meet("log");
        let log = ring[0].hear::<Value>();
        let parts = [
            "[1,",
            "tag 7",
            &format!("(pid {}", ring[1].pid()),
            "is alive and has not sent",
        ];
        assert_holds(&log.to_string(), &parts);

        ring[1].stop();
        let report = report_once(folder.path(), |it| {
            let end = &it["chain_ends"][0];
            end["state"] == "stale" && end["is_silent"] == true && end["waiters"] == 2
        });
        assert_eq!(
            (&report["chain_ends"][0]["rank"], &report["cycles"]),
            (&json!(1), &json!([]))
        );
        assert_holds(
            &status(folder.path(), "").output(),
            &["Stale", "1.json", "has been silent for"],
        );
        ring.iter_mut().for_each(Peer::kill);
    };
    roles(main, join_ring);
}

#[test]
fn with_no_file_a_warning_and_a_timeout_say_the_same_and_off_is_silent() {
    pair(
        |peer| {
            let engine = open_with(config().stall_warning(Some(SHORT)));
            let (sender, receiver) = both_ways(&engine, peer);
            let (mut sending, mut receiving) = (
                send(&engine, &sender, 1, LARGE, 3),
                receive(&engine, &receiver, 8, 4),
            );
            for (error, request, cause) in [
                (
                    sending.wait(SHORT).unwrap_err(),
                    "tag 3",
                    "is alive and has not posted",
                ),
                (
                    receiving.wait(SHORT).unwrap_err(),
                    "tag 4",
                    "is alive and has not sent",
                ),
            ] {
                let text = error.to_string();
                assert_eq!(error.kind(), ErrorKind::TimedOut);
                assert_holds(&text, &[request, cause, &format!("(pid {}", peer.pid())]);
                let words = &text[text.find("peer ").unwrap()..];
                until("the warning comes", || warnings_with(words) == 1);
            }
            peer.meet("warned");
            done(send(&engine, &sender, 2, 8, 5));
            done(sending);
            check(&done(receiving), 3, 8);
            assert_eq!(warnings_with(""), 2);
        },
        |line| {
            let engine = open_with(config().stall_warning(None));
            let (sender, receiver) = both_ways(&engine, line);
            let unwatched = receive(&engine, &receiver, 8, 5);
            line.meet("warned");
            check(&done(unwatched), 2, 8);
            check(&done(receive(&engine, &receiver, LARGE, 3)), 1, LARGE);
            done(send(&engine, &sender, 3, 8, 4));
            assert_eq!(warnings_with(""), 0);
        },
    );
}
