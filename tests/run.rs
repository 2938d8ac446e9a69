//! `fabwire run` and `fabwire env`, and how `fabwire check` finds the plugin that NCCL would.

#![cfg(feature = "cli")]

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use tempfile::TempDir;

const FABWIRE: &str = env!("CARGO_BIN_EXE_fabwire");
const PLUGIN: &str = "NCCL_NET_PLUGIN";

/// The command, and perhaps the plugin, laid out as in the tarball.
struct Installation {
    root: TempDir,
    command: PathBuf,
    library: PathBuf,
}

impl Installation {
    fn new(folder: &str) -> Self {
        let root = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let prefix = root.path().canonicalize().unwrap().join(folder);
        let built = env::current_exe().unwrap().with_file_name("libfabwire.so");
        let link = |original: &Path, name| {
            let path = prefix.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            // A copy could not be run while another test's fork has it open for writing.
            fs::hard_link(original, &path).unwrap();
            path
        };
        Self {
            command: link(FABWIRE.as_ref(), "bin/fabwire"),
            library: link(&built, "lib/libnccl-net-fabwire.so"),
            root,
        }
    }

    fn fabwire(&self, arguments: &[&str]) -> Command {
        let mut command = plain(&self.command);
        command.args(arguments).current_dir(&self.root);
        command
    }
}

/// A command with none of the developer's settings, which opens nothing but loopback.
fn plain(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    let kept = env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH");
    command.env_clear().envs(kept).env("FABWIRE_DEVICES", "=lo");
    command
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", text(&output.stderr));
    output
}

fn refusal(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    (output.status.code(), text(&output.stderr))
}

/// Reads what `env -0` printed.
fn environment(output: &Output) -> BTreeMap<String, String> {
    let all = text(&output.stdout);
    let pairs = all.split('\0').filter_map(|pair| pair.split_once('='));
    pairs.map(|(a, b)| (a.into(), b.into())).collect()
}

#[test]
fn in_a_checkout_the_command_gets_what_nccl_needs_and_empty_means_unset() {
    let mut command = plain(FABWIRE);
    command.args(["run", "--", "env", "-0"]);
    let output = succeed(command.envs([(PLUGIN, ""), ("NCCL_NET", " "), ("OTHER", "kept")]));
    let given = environment(&output);
    let built = env::current_exe().unwrap().with_file_name("libfabwire.so");
    assert!(Path::new(&given[PLUGIN]).is_absolute());
    assert!(fs::read(&given[PLUGIN]).unwrap() == fs::read(built).unwrap());
    assert_eq!(given["NCCL_NET"], "fabwire");
    assert_eq!(given["NCCL_NET_PLUGIN_REF_COUNT"], "1");
    assert_eq!(given["OTHER"], "kept");
    assert_eq!(text(&output.stderr), "");
}

#[test]
fn an_installation_is_found_through_a_link_to_its_command() {
    let installed = Installation::new("moved elsewhere");
    let link = installed.root.path().join("link");
    symlink(&installed.command, &link).unwrap();
    let output = succeed(plain(link).args(["run", "env", "-0"]));
    assert_eq!(Path::new(&environment(&output)[PLUGIN]), installed.library);
}

#[test]
fn what_the_user_set_wins_with_a_warning_if_it_keeps_fabwire_out() {
    let installed = Installation::new("prefix");
    for (name, value, warning) in [
        ("NCCL_NET_PLUGIN_REF_COUNT", "0", None),
        ("NCCL_NET", "FabWire", None),
        ("NCCL_NET", "Socket", Some("NCCL will not use fabwire")),
        (PLUGIN, "ofi", Some("fail unless that is fabwire's")),
        (PLUGIN, "/wrong/path.so", Some("there is no file")),
    ] {
        let output = succeed(installed.fabwire(&["run", "env", "-0"]).env(name, value));
        assert_eq!(environment(&output)[name], value);
        let said = text(&output.stderr);
        let is_right = warning.map_or(said.is_empty(), |words| said.contains(words));
        assert!(is_right, "{name}={value}: {said}");
    }
}

#[test]
fn a_shell_that_reads_the_exports_gets_the_same_variables_whatever_their_text() {
    let installed = Installation::new("it's $HOME; `touch made` \"here\"\n!");
    let odd = OsStr::from_bytes(b"$(touch made) \\ \xff");
    let with_odd = |mut command: Command| succeed(command.env("NCCL_NET_PLUGIN_REF_COUNT", odd));
    let exports = with_odd(installed.fabwire(&["env"])).stdout;
    let script = [&exports[..], b"exec env -0"].concat();
    let mut shell = plain("sh");
    shell.arg("-c").arg(OsStr::from_bytes(&script));
    let mut read = environment(&succeed(shell.current_dir(&installed.root)));
    let run = environment(&with_odd(installed.fabwire(&["run", "env", "-0"])));
    // The shell adds variables of its own.
    read.retain(|name, _| run.contains_key(name));
    assert_eq!(read, run);
    assert_eq!(Path::new(&read[PLUGIN]), installed.library);
    assert!(!installed.root.path().join("made").exists());
}

#[test]
fn variables_that_libfabric_would_misread_are_corrected() {
    let given = [("FI_PROVIDER", ""), ("FI_TCP_IFACE", "\"lo\"\r")];
    for line in ["exec \"$0\" run env -0", "eval \"$(\"$0\" env)\"; env -0"] {
        let output = succeed(plain("sh").args(["-c", line, FABWIRE]).envs(given));
        let corrected = environment(&output);
        assert!(!corrected.contains_key("FI_PROVIDER"), "{line}");
        assert_eq!(corrected["FI_TCP_IFACE"], "lo");
        assert_eq!(text(&output.stderr), "");
    }
    let output = succeed(plain(FABWIRE).arg("info").envs(given));
    assert!(text(&output.stderr).contains("the empty FI_PROVIDER"));
}

#[test]
fn commands_that_start_processes_work_with_sigchld_ignored() {
    let bench = "bench --pattern pingpong --sizes 8 --rounds 1 --iterations 4";
    let allreduce = "bench --pattern allreduce --ranks 2 --sizes 8 --rounds 1 --iterations 4";
    for arguments in ["env", "check --case groups", bench, allreduce] {
        let mut command = plain(FABWIRE);
        let ignore = || {
            // SAFETY: ignoring a signal runs no code.
            unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
            Ok(())
        };
        // SAFETY: the closure makes one system call.
        unsafe { command.pre_exec(ignore) };
        let output = succeed(command.args(arguments.split(' ')));
        assert_eq!(text(&output.stderr), "", "{arguments}");
    }
}

#[test]
fn the_command_takes_over_the_process_with_its_arguments_input_and_status() {
    let installed = Installation::new("prefix");
    let input = installed.root.path().join("input");
    fs::write(&input, "typed").unwrap();
    let script = r#"printf '%s|' $$ "$@"; cat; exit 7"#;
    let mut command = installed.fabwire(&["run", "sh", "-c", script, "sh", "--help", "--", "a b"]);
    command.stdin(fs::File::open(input).unwrap());
    let child = command.stdout(Stdio::piped()).spawn().unwrap();
    let expected = format!("{}|--help|--|a b|typed", child.id());
    let output = child.wait_with_output().unwrap();
    assert_eq!(text(&output.stdout), expected);
    assert_eq!(output.status.code(), Some(7));

    // Rust programs ignore this signal, and the command must not inherit that.
    let mut command = installed.fabwire(&["run", "sh", "-c", "kill -PIPE $$"]);
    assert_eq!(command.status().unwrap().signal(), Some(libc::SIGPIPE));
}

#[test]
fn a_command_that_cannot_start_is_named_with_the_status_that_a_shell_gives() {
    let installed = Installation::new("prefix");
    fs::write(installed.root.path().join("train.py"), "").unwrap();
    for (program, status, words) in [
        ("no-such-program", 127, "\"no-such-program\": No such file"),
        ("train.py", 127, "put ./ before"),
        ("./train.py", 126, "Permission denied"),
        ("NCCL_DEBUG=INFO", 127, "before `fabwire run`"),
        ("python3 ./train.py", 127, "leave out the quotes"),
    ] {
        let (code, said) = refusal(&mut installed.fabwire(&["run", "--", program]));
        assert!(code == Some(status) && said.contains(words), "{said}");
    }
}

#[test]
fn a_bad_setting_stops_the_launch_and_a_host_without_a_device_does_not() {
    let installed = Installation::new("prefix");
    let run = || installed.fabwire(&["run", "echo", "started"]);
    let (_, said) = refusal(run().env("FABWIRE_EAGER_MAX_SIZE", "lots"));
    assert!(said.contains("FABWIRE_EAGER_MAX_SIZE=\"lots\""), "{said}");

    let output = succeed(run().env("FABWIRE_DEVICES", "=nic7"));
    assert_eq!(text(&output.stdout), "started\n");
    assert!(text(&output.stderr).contains("FABWIRE_DEVICES==nic7"));
}

#[test]
fn the_launch_gives_each_warning_about_settings_and_devices_once() {
    let mut command = plain(FABWIRE);
    command.envs([("FABWIRE_RAIL", "2"), ("NCCL_SOCKET_FAMILY", "ipv6")]);
    let said = text(&succeed(command.args(["run", "true"])).stderr);
    for words in ["Did you mean FABWIRE_RAILS?", "FAMILY=ipv6 is ignored"] {
        assert_eq!(said.matches(words).count(), 1, "{said}");
    }
}

#[test]
fn without_a_plugin_it_says_how_to_get_one() {
    let installed = Installation::new("prefix");
    let elsewhere = installed.root.path().join("libfabwire.so");
    fs::rename(&installed.library, &elsewhere).unwrap();
    for arguments in [&["env"][..], &["run", "echo", "started"]] {
        let (_, said) = refusal(&mut installed.fabwire(arguments));
        assert!(said.contains("cargo build --release"), "{said}");
        succeed(installed.fabwire(arguments).env(PLUGIN, &elsewhere));
    }
}

const CHECK: [&str; 4] = ["check", "--json", "--case", "init"];

fn checked_file(command: &mut Command) -> PathBuf {
    let report: serde_json::Value = serde_json::from_slice(&succeed(command).stdout).unwrap();
    report["plugin"]["path"].as_str().unwrap().into()
}

#[test]
fn a_plugin_that_must_go_by_name_is_put_on_the_loaders_path() {
    // NCCL before 2.21 takes no path, and from 2.27 it splits one at a comma.
    for (folder, value) in [("prefix", "fabwire"), ("one,two", "")] {
        let installed = Installation::new(folder);
        let mut command = installed.fabwire(&["run", FABWIRE]);
        command.args(CHECK).env(PLUGIN, value);
        assert_eq!(checked_file(&mut command), installed.library);
    }
}

#[test]
fn check_loads_the_file_that_nccl_would() {
    let installed = Installation::new("prefix");
    let check = |value: &str| {
        let mut command = plain(FABWIRE);
        let folder = installed.library.parent().unwrap();
        command.args(CHECK).env(PLUGIN, value).current_dir(folder);
        command
    };
    let path = installed.library.to_str().unwrap();
    for value in [path, &format!("/wrong/path.so,{path}")] {
        assert_eq!(checked_file(&mut check(value)), installed.library);
    }
    let mut overridden = check("/wrong/path.so");
    overridden.args(["--plugin", path]);
    assert_eq!(checked_file(&mut overridden), installed.library);
    assert!(checked_file(&mut check("")).ends_with("libfabwire.so"));

    for (value, words) in [
        ("/wrong/path.so", "/wrong/path.so: cannot open"),
        ("absent", "libnccl-net-absent.so: cannot open"),
        // The loader does not search the current folder.
        ("libnccl-net-fabwire.so", "cannot open"),
        ("libc.so.6", "exports none of ncclNetPlugin_v6"),
        ("none", "load no plugin"),
    ] {
        let (_, said) = refusal(&mut check(value));
        assert!(said.contains(PLUGIN) && said.contains(words), "{said}");
    }
}
