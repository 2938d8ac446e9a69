//! `fabwire status` on files that are old, damaged or strange.

use std::fs;
use std::path::Path;

use fabwire::internal::now_millis;
use serde_json::{Value, json};

use crate::ranks::{Process, fabwire, json as parse, run};
use crate::{assert_holds, status};

const FIRST_RELEASE: &str = include_str!("../fixtures/stats-v1.json");
const RUNNING: &str = include_str!("../fixtures/stats-running.json");

/// Writes the example of a running rank, as of now and with these fields changed.
fn write(path: &Path, changes: Value) {
    let mut file = parse(RUNNING);
    file["written_at_millis"] = now_millis().into();
    file["interval_millis"] = 600_000.into();
    (file.as_object_mut().unwrap()).extend(changes.as_object().unwrap().clone());
    fs::write(path, file.to_string()).unwrap();
}

#[test]
fn rates_add_up_over_running_ranks_and_a_file_counts_once() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    write(&at("0"), json!({}));
    write(&at("1"), json!({"rank": 1, "writer": "b"}));
    write(
        &at("2"),
        json!({"rank": 2, "writer": "c", "written_at_millis": 1}),
    );
    fs::copy(at("0"), at("copy")).unwrap();
    fs::write(
        at("old"),
        format!("\u{feff}{}", FIRST_RELEASE.replace('\n', "\r\n")),
    )
    .unwrap();

    let report = parse(&run(fabwire("status --json").args([at(""), at("old")])).output());
    let states = report["processes"].as_array().unwrap().iter();
    let states = Vec::from_iter(states.map(|it| &it["state"]));
    assert_eq!(states, ["running", "running", "stale", "closed"]);
    assert_eq!(report["totals"]["rates"]["sent_bytes_per_second"], 4e6);
    assert_eq!(report["processes"][0]["totals"]["eager_share"], 0.75);
    let parts = [
        "2 running, 1 stale, 1 closed",
        "Sending 4.00 MB/s",
        "75%",
        "It has no file here",
    ];
    assert_holds(&status(folder.path(), "").output(), &parts);
    assert_holds(
        &status(folder.path(), "--min-wait 1h").output(),
        &["No rank has waited"],
    );
}

#[test]
fn a_damaged_or_oversize_file_is_named_and_skipped() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    fs::write(at("cut.json"), &RUNNING[..300]).unwrap();
    fs::write(
        at("deep.json"),
        r#"{"peers":"#.to_owned() + &"[".repeat(1 << 20),
    )
    .unwrap();
    fs::File::create(at("huge.json"))
        .unwrap()
        .set_len(1 << 36)
        .unwrap();
    status(folder.path(), "").assert_failed("found no stats file");
    status(&at("absent"), "").assert_failed("absent cannot be read");
    status("/dev/null".as_ref(), "").assert_failed("is not a regular file");

    write(&at("good.json"), json!({}));
    for options in ["", "--json", "--prometheus"] {
        let ended = status(folder.path(), options);
        let parts = [
            "cut.json is damaged",
            "deep.json is damaged",
            "huge.json",
            "larger than 16 MiB",
        ];
        assert_holds(&ended.stderr, &parts);
        assert_holds(&ended.output(), &["gpu-node-1"]);
    }
}

#[test]
fn text_from_files_stays_text_and_no_number_is_too_large() {
    const TEXT: &str = "a\"} 1\nb\u{1b}[2J\u{9b}\u{202e}\\";
    let folder = tempfile::tempdir().unwrap();
    let mut file = parse(&RUNNING.replace("\"gpu-node-2\"", &json!(TEXT).to_string()));
    file["host"] = TEXT.into();
    file["rails"][0]["device"] = TEXT.into();
    file["open_requests"][0]["age_millis"] = u64::MAX.into();
    file["peers"][0]["open"] = u64::MAX.into();
    file["counters"]["sent"]["eager_bytes"] = u64::MAX.into();
    (file["world_size"], file["interval_millis"]) = (u64::MAX.into(), u64::MAX.into());
    write(&folder.path().join(TEXT), file.clone());
    file["writer"] = "other".into();
    write(&folder.path().join("twin"), file);
    fs::write(folder.path().join(format!("{TEXT}.bad")), "").unwrap();

    for options in ["", "--prometheus"] {
        let ended = status(folder.path(), options);
        let text = ended.stderr.clone() + &ended.output();
        assert!(
            text.chars()
                .all(|it| it == '\n' || (' '..='~').contains(&it)),
            "{text}"
        );
        assert!(!text.contains("\nb"), "{text}");
    }
    let metrics = status(folder.path(), "--prometheus").output();
    assert_holds(
        &metrics,
        &[r#"host="a\"} 1\\nb\\u{1b}[2J\\u{9b}\\u{202e}\\","#],
    );
    assert_eq!(
        parse(&status(folder.path(), "--json").output())["processes"][0]["host"],
        TEXT
    );
}

#[test]
fn watch_waits_for_the_first_file_and_follows_it() {
    let folder = tempfile::tempdir().unwrap();
    let watcher = Process::start(fabwire("status --watch --every 100ms").arg(folder.path()));
    watcher.stdout.find("found no stats file");
    for state in ["running", "exited"] {
        write(&folder.path().join("0.json"), json!({"state": state}));
        watcher
            .stdout
            .find(&format!("1 process on 1 host: 1 {state}"));
    }
}
