//! `fabwire bench` and `fabwire tune`, run as a user runs them. No test judges speed.

#[path = "support/ranks.rs"]
mod ranks;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use ranks::{Ended, FABWIRE, Process, children, own_library, run};
use serde_json::Value;

/// Few and short rounds, for tests that need no interval.
const QUICK: &str = "--rounds 1 --iterations 16";

fn fabwire(arguments: &str) -> Command {
    let mut command = Command::new(FABWIRE);
    command.args(arguments.split_whitespace());
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    // The tests choose their own limits. The provider may come from the test matrix.
    for name in ["FABWIRE_EAGER_MAX_SIZE", "OFI_NCCL_EAGER_MAX_SIZE"] {
        command.env_remove(name);
    }
    command
}

fn stdout(command: &mut Command) -> String {
    let ended = run(command);
    assert_eq!(ended.stderr, "");
    ended.output()
}

fn json(arguments: &str) -> Value {
    ranks::json(&stdout(fabwire(arguments).arg("--json")))
}

fn complaint(ended: Ended) -> String {
    assert!(!ended.status.success() && ended.stdout.is_empty());
    assert!(!ended.stderr.contains("panicked"), "{}", ended.stderr);
    ended.stderr
}

fn each<'a>(list: &'a Value, field: &'a str) -> Vec<&'a Value> {
    let items = list.as_array().unwrap();
    items.iter().map(|item| &item[field]).collect()
}

/// Whether `new` has every field of `old`, in lists too, with a value of the same type.
fn keeps_fields(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => {
            (old.iter()).all(|(name, old)| new.get(name).is_some_and(|new| keeps_fields(old, new)))
        }
        (Value::Array(old), Value::Array(new)) => keeps_fields(&old[0], &new[0]),
        _ => std::mem::discriminant(old) == std::mem::discriminant(new),
    }
}

#[test]
fn with_no_choices_it_shows_on_beside_off_from_0_bytes_to_4_mib() {
    let text = stdout(&mut fabwire("bench --rounds 1 --duration 1ms"));
    let wanted = "== pingpong|== stream|== late|on 8 KiB|on / off|/ bare|p99|MB/s| 0 B |4 MiB";
    for part in wanted.split('|') {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }
    assert!(text.lines().all(|l| l.chars().count() <= 100), "{text}");
}

#[test]
fn json_keeps_version_1_and_its_counters_prove_the_path() {
    let options = "--rounds 6 --iterations 4 --pattern pingpong";
    let report = json(&format!(
        "bench {options} --sizes 0,100,101 --eager-max-size 100,-1"
    ));
    let version_1 = serde_json::from_str(include_str!("fixtures/bench-v1.json")).unwrap();
    assert!(keeps_fields(&version_1, &report), "{report:#}");
    assert_eq!(report["version"], 1);
    assert_eq!(
        each(&report["contenders"], "name"),
        ["on 100 B", "off", "bare"]
    );
    for (row, eager) in each(&report["results"], "measurements")
        .iter()
        .zip([24, 24, 0])
    {
        let [on, off] = [0, 1].map(|contender| &row[contender]["traffic"]);
        assert_eq!(on["eager_messages"], eager, "{row:#}");
        assert_eq!(on["rendezvous_messages"], 24 - eager, "{row:#}");
        assert_eq!(off["rendezvous_messages"], 24, "{row:#}");
    }
}

#[test]
fn rails_and_idle_channels_are_compared_with_their_absence() {
    let options = "--rails 1,2 --idle-channels 5 --eager-max-size 1k --no-bare";
    let report = json(&format!(
        "bench {QUICK} {options} --pattern mixed,mixed-pingpong --sizes 256k"
    ));
    let comparisons = &report["results"][0]["comparisons"];
    let pairs = each(comparisons, "subject")
        .into_iter()
        .zip(each(comparisons, "reference"));
    let pairs: Vec<String> = pairs.map(|(a, b)| format!("{a}/{b}")).collect();
    assert!(pairs.contains(&r#""on 1 KiB (x2)"/"on 1 KiB (x1)""#.into()));
    assert!(pairs.contains(&r#""on 1 KiB (x1 +5)"/"on 1 KiB (x1)""#.into()));
    let description = report["contenders"][2]["description"].as_str().unwrap();
    assert!(description.contains('+'), "{description}");
}

#[test]
fn csv_and_a_plot_come_from_one_run() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("speed.svg");
    let mut command = fabwire(&format!(
        "bench {QUICK} --pattern stream --sizes 0 --csv --plot"
    ));
    let csv = stdout(command.arg(&plot));
    let lines: Vec<&str> = csv.lines().collect();
    assert!(lines[0].starts_with("pattern,size,contender,"), "{csv}");
    assert!(lines[1].starts_with("stream,0,on 8 KiB,"), "{csv}");
    assert!(fs::read_to_string(plot).unwrap().starts_with("<svg"));
}

#[test]
fn a_plugin_runs_beside_fabwire_at_each_limit_and_leaves_a_profile_for_tune() {
    let folder = tempfile::tempdir().unwrap();
    let (library, files) = (own_library(), folder.path().display());
    let plugin = format!("{library},FABWIRE_EAGER_MAX_SIZE=0,FABWIRE_STATS_FILE={files}/%p.json");
    let mut command = fabwire(&format!("bench {QUICK} --pattern late --sizes 100 --json"));
    let report: Value = serde_json::from_str(&stdout(command.args(["--plugin", &plugin]))).unwrap();
    let contenders = &report["contenders"];
    assert_eq!(
        each(contenders, "name"),
        ["on 8 KiB", "off", "plugin 1", "bare"]
    );
    for description in &each(contenders, "description")[..3] {
        assert!(
            description
                .as_str()
                .unwrap()
                .starts_with("NCCL plugin \"fabwire\" v12")
        );
    }

    // Only the plugin's two processes were given the variable.
    let mut command = fabwire("tune --rounds 6 --iterations 4 --json --profile");
    let advice: Value = serde_json::from_str(&stdout(command.arg(folder.path()))).unwrap();
    let (job, candidates) = (&advice["replay"]["job"], &advice["replay"]["candidates"]);
    assert_eq!(job["files"], 2);
    assert_eq!(each(&job["classes"], "mean_size"), [100]);
    assert!(job["classes"][0]["late"].as_u64() > Some(0), "{job:#}");
    assert_eq!(each(candidates, "eager_max_size"), [0, 256]);
}

/// A run beside a plugin that insists on shm, where fabwire would take tcp.
fn beside_a_plugin_on_shm(options: &str) -> Command {
    let options = format!("{options} --pattern pingpong --sizes 8 --eager-max-size 1k --plugin");
    let mut command = fabwire(&format!("bench {QUICK} {options}"));
    let library = own_library();
    command.arg(format!("{library},FI_PROVIDER=shm,FABWIRE_PROVIDER=shm"));
    command.env_remove("FABWIRE_PROVIDER");
    command
}

#[test]
fn the_other_contenders_follow_a_plugin_to_its_provider() {
    let output = run(&mut beside_a_plugin_on_shm("--json"));
    let report = ranks::json(&output.stdout);
    assert_eq!(each(&report["contenders"], "provider"), ["shm"; 3]);
    assert_eq!(report["setup"]["provider"], "shm");
    let preferred = report["setup"]["preferred_provider"].as_str().unwrap();
    let note = format!("did not take {preferred} here, so fabwire and bare run on its shm");
    let stderr = output.stderr;
    assert!(
        preferred.starts_with("tcp") && stderr.contains(&note),
        "{stderr}"
    );
}

#[test]
fn a_named_provider_stays_and_a_plugin_on_another_is_called_not_comparable() {
    let text = stdout(&mut beside_a_plugin_on_shm("--provider tcp;ofi_rxm"));
    let note = "NOT COMPARABLE: plugin 1 runs on shm, and fabwire on tcp;ofi_rxm.";
    assert!(text.contains(note), "{text}");
    assert_eq!(text.matches(" (tcp;ofi_rxm)\n").count(), 2, "{text}");
}

#[test]
fn every_contender_can_post_its_receives_ahead() {
    let options = "--receives-ahead 4 --api rust,nccl --pattern pingpong,mixed-pingpong,stream";
    let report = json(&format!("bench {QUICK} {options} --sizes 16k"));
    let ahead = each(&report["results"], "receives_ahead");
    assert_eq!(ahead, [&4.into(), &4.into(), &Value::Null]);
    assert_eq!(each(&report["contenders"], "kind")[4], "bare");
}

#[test]
fn tune_ends_with_the_line_to_paste() {
    let text = stdout(&mut fabwire(
        "tune --rounds 6 --iterations 4 --eager-max-size 1k,4k",
    ));
    assert!(text.contains("4 KiB") && text.contains("Recommended limit: "));
    let line = text.lines().last().unwrap().trim();
    let limit = line.strip_prefix("export FABWIRE_EAGER_MAX_SIZE=");
    assert!(
        match text.contains("inconclusive, keep the default") {
            true => limit == Some("8192"),
            false => matches!(limit, Some("0" | "1024" | "4096")),
        },
        "{text}"
    );
}

#[test]
fn a_profile_decides_which_limits_are_worth_trying() {
    let advice = |name: &str| {
        json(&format!(
            "tune --rounds 6 --iterations 4 --profile docs/profiles/{name}.json"
        ))
    };
    let small = advice("small-and-late");
    let tried = each(&small["replay"]["candidates"], "eager_max_size");
    assert_eq!(tried, [0, 256, 1024, 8192]);
    let large = advice("large-and-prompt");
    assert_eq!(large["export"], "export FABWIRE_EAGER_MAX_SIZE=0");
    assert!(small["reason"].as_str().unwrap().contains("upper bound"));
}

/// What `tune` makes of a job that sent 1,000 messages of 1 KiB, all from GPU memory.
fn advice_for_gpus(late: u64, eager: u64, options: &str) -> Value {
    let mut file = ranks::json(include_str!("fixtures/stats-v1.json"));
    file["counters"]["sent"]["eager_messages"] = eager.into();
    file["size_classes"] = serde_json::json!([{
        "max_size": 1024, "sends": 1000, "bytes": 1_024_000, "gpu_sends": 1000,
        "waits": late, "wait_nanos": late * 50_000, "early_arrivals": 0, "early_nanos": 0,
    }]);
    let profile = tempfile::NamedTempFile::new().unwrap();
    fs::write(&profile, file.to_string()).unwrap();
    let path = profile.path().display();
    json(&format!(
        "tune --rounds 6 --iterations 256 {options} --profile {path}"
    ))
}

#[test]
fn sends_from_gpu_memory_are_replayed_eagerly_only_where_the_receive_was_late() {
    let advice = advice_for_gpus(250, 0, "");
    let traffic = &advice["replay"]["candidates"][1]["traffic"];
    assert_eq!(traffic["eager_messages"], 6 * 64, "{advice:#}");
    assert_eq!(traffic["rendezvous_messages"], 6 * 192, "{advice:#}");
    assert_eq!(advice_for_gpus(0, 0, "")["eager_max_size"], 0);
}

#[test]
fn a_replay_that_cannot_show_the_defaults_gain_does_not_turn_eager_off() {
    for (advice, gap) in [
        (advice_for_gpus(0, 400, ""), "eager on can hide"),
        (
            advice_for_gpus(250, 0, "--eager-max-size 256"),
            "the default sends more",
        ),
    ] {
        assert_eq!(advice["conclusive"], false, "{advice:#}");
        assert_eq!(advice["export"], "export FABWIRE_EAGER_MAX_SIZE=8192");
        assert!(advice["reason"].as_str().unwrap().contains(gap));
    }
}

#[test]
fn a_folder_of_profiles_counts_each_file_once_and_names_what_it_skips() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let profiles = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/profiles");
    for name in ["a.json", "4242", "a.json.node.7.tmp"] {
        fs::copy(profiles.join("small-and-late.json"), path(name)).unwrap();
    }
    std::os::unix::fs::symlink("a.json", path("latest.json")).unwrap();
    fs::write(path("job.log"), "step 1\n").unwrap();
    let tune = || {
        let mut command = fabwire("tune --rounds 6 --iterations 4 --json --profile");
        run(command.args([path(""), path("a.json")]))
    };
    let ended = tune();
    assert!(
        ended.stderr.contains("job.log is not a"),
        "{}",
        ended.stderr
    );
    assert_eq!(ranks::json(&ended.output())["replay"]["job"]["files"], 2);

    let huge = fs::File::create(path("huge.json")).unwrap();
    huge.set_len(1 << 40).unwrap();
    tune().assert_failed("huge.json is not a fabwire stats file: it is larger than 16 MiB");
}

#[test]
fn a_pattern_of_two_ranks_says_which_of_three_it_measured() {
    let bench = format!("bench {QUICK} --ranks 3 --pattern pingpong --sizes 8");
    let text = stdout(&mut fabwire(&bench));
    for words in ["between rank 0 (", "and rank 2 (", "of 3 ranks"] {
        assert!(text.contains(words), "{text}");
    }
    assert_eq!(each(&json(&bench)["setup"]["pair"], "rank"), [0, 2]);
}

#[test]
fn bad_input_is_named_once() {
    for (arguments, cause) in [
        ("bench --sizes 8,1.5k", "\"1.5k\" is not allowed"),
        ("bench --sizes 1G", "the most is 256 MiB"),
        ("bench --eager-max-size 2M", "at most 1 MiB"),
        ("bench --rounds 0", "0 is not in 1..=1000"),
        ("bench --receives-ahead 9", "9 is not in 1..=8"),
        (
            "bench --receives-ahead 4 --pattern late",
            "applies only to the patterns pingpong",
        ),
        ("bench --plot a.png", "must end in .svg"),
        (
            "bench --plot absent/a.svg",
            "cannot write the plot absent/a.svg",
        ),
        ("bench --provider nonesuch", "fabwire: error"),
        ("bench --ranks 1", "takes two ranks"),
        (
            "bench --api rust --plugin absent.so",
            "cannot load the plugin absent.so",
        ),
        ("links --ranks 1", "takes two ranks"),
        ("links --size 0", "raise --size"),
        ("links --slow-below 0.5", "from 1 to 99"),
        ("links --provider nonesuch", "fabwire: error"),
        ("links --plot absent/a.svg", "cannot write the plot"),
        ("tune --profile ffi", "ffi holds no stats file"),
        ("tune --rounds 5", "must be at least 6"),
        ("tune --eager-max-size off", "needs a limit above 0"),
        ("tune --profile absent.json", "absent.json cannot be read"),
        (
            "tune --profile tests/fixtures/bench-v1.json",
            "bench-v1.json is not a fabwire stats file",
        ),
    ] {
        let stderr = complaint(run(&mut fabwire(arguments)));
        assert_eq!(stderr.matches(cause).count(), 1, "{arguments}: {stderr}");
    }
}

#[test]
fn completions_that_cannot_be_written_are_an_error() {
    assert!(stdout(&mut fabwire("completions bash")).contains("--eager-max-size"));
    let full = fs::File::create("/dev/full").unwrap();
    let output = fabwire("completions bash").stdout(full).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(
        stderr.contains("cannot write to standard output"),
        "{stderr}"
    );
}

/// A run that would last for minutes, caught while its workers are at work.
struct LongRun {
    rank_0: Process,
    rank_1: u32,
    /// The one of rank 1 that is polling.
    worker: u32,
}

/// Whether a process has had half a second of CPU time.
fn is_polling(pid: &u32) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let user_and_system = stat.split(' ').skip(13).take(2);
    user_and_system.flat_map(str::parse::<u64>).sum::<u64>() >= 50
}

fn signal(pid: u32, signal: libc::c_int) {
    // SAFETY: `kill` touches no memory, and the process is one that this test started.
    assert_eq!(unsafe { libc::kill(pid as libc::pid_t, signal) }, 0);
}

impl LongRun {
    fn start() -> Self {
        let endless = "--pattern pingpong --sizes 8 --iterations 1000000000 --eager-max-size 0";
        let rank_0 = Process::start(&mut fabwire(&format!("bench {endless}")));
        let deadline = Instant::now() + Duration::from_secs(60);
        let at_work = |rank_1| Some((rank_1, children(rank_1).into_iter().find(is_polling)?));
        let (rank_1, worker) = loop {
            if let Some(found) = children(rank_0.id()).into_iter().find_map(at_work) {
                break found;
            }
            assert!(Instant::now() < deadline, "no worker got to work");
            std::thread::sleep(Duration::from_millis(20));
        };
        Self {
            rank_0,
            rank_1,
            worker,
        }
    }

    /// Every process of the run holds its standard error, which so ends with the last of them.
    fn wait_for_every_process(self) -> String {
        complaint(self.rank_0.end())
    }
}

#[test]
fn ctrl_c_leaves_no_process() {
    let run = LongRun::start();
    signal(run.rank_0.id(), libc::SIGINT);
    run.wait_for_every_process();
}

#[test]
fn a_killed_rank_is_reported() {
    let run = LongRun::start();
    signal(run.rank_1, libc::SIGKILL);
    let stderr = run.wait_for_every_process();
    assert!(stderr.contains("the other rank is lost"), "{stderr}");
}

#[test]
fn a_killed_worker_is_reported() {
    let run = LongRun::start();
    let pid = run.worker;
    signal(pid, libc::SIGTERM);
    let stderr = run.wait_for_every_process();
    assert!(stderr.contains(&pid.to_string()), "{stderr}");
}

#[test]
fn a_contender_that_never_finishes_is_given_up() {
    let endless = "bench --pattern late --sizes 8 --lateness 1h --timeout 1s";
    let stderr = complaint(run(&mut fabwire(endless)));
    assert!(stderr.contains("no result after 1s"), "{stderr}");
}
