use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::environment::warning_for;
use super::table::{EAGER_MAX_SIZE, PEER_TIMEOUT};
use super::*;
use crate::ErrorKind;

const AWS_NAME: &str = "OFI_NCCL_EAGER_MAX_SIZE";
const TOKEN: &str = "FABWIRE_BOOTSTRAP_TOKEN";

fn read(variables: &[(&str, &str)]) -> Result<Config> {
    Config::from_lookup(|wanted| {
        let found = variables.iter().find(|(name, _)| *name == wanted);
        found.map(|(_, value)| value.into())
    })
}

#[test]
fn the_eager_limit_is_read_in_every_spelling() {
    let spellings: [(usize, &[&str]); 7] = [
        (8192, &["8192", "8k", "8KiB", "8 KB", " 8  kIb\t", "8192B"]),
        (0, &["0", "off", " OFF ", "-1", "0k", "never", "False"]),
        (8192, &["on", "auto", "YES\r", ""]),
        (4096, &["4Ki", "4096 bytes", "\"4k\"", "' 4k '\r"]),
        (0, &["disabled", "'0'"]),
        (1, &["1"]),
        (1 << 20, &["1m", "1 MiB", "1024K"]),
    ];
    for (size, texts) in spellings {
        for text in texts {
            let config = read(&[(EAGER_MAX_SIZE, text)]).unwrap();
            assert_eq!(config.values().unwrap().eager_max_size, size, "{text:?}");
        }
    }
}

#[test]
fn a_bad_value_names_the_variable_the_value_and_what_is_allowed() {
    let sizes = [
        "k",
        "8x",
        "'8k",
        "-2",
        "1.5k",
        "8 k b",
        "1048577",
        "2M",
        "é",
        "17179869184g",
    ];
    let cases: [(&str, &[&str], &str); 11] = [
        (EAGER_MAX_SIZE, &sizes, "at most 1 MiB"),
        (AWS_NAME, &["many"], "at most 1 MiB"),
        (
            PEER_TIMEOUT,
            &["0.01", "3,5", "1.2.3", "-1s", "1ms", "2d", "soon"],
            "`3s`",
        ),
        (table::STALL_WARNING, &["1ms", "soon"], "`off`"),
        (table::STATS_INTERVAL, &["0", "off", "2d"], "`100ms`"),
        (table::RAILS, &["0", "5", "two"], "1 to 4"),
        (table::PROVIDER, &["tcp,shm", "^shm"], "one provider"),
        (table::DEVICES, &["eth0,^ib"], "to exclude"),
        (table::FORCE_WRITE_DONE, &["2"], "`true`"),
        (table::ORDERED_WRITES, &["128"], "`true`"),
        (
            "FABWIRE_BOOTSTRAP",
            &["node", ":1", "a:70000", "fd00::1", "tcp://node:1"],
            "HOST:PORT",
        ),
    ];
    for (name, texts, allowed) in cases {
        for text in texts {
            let error = read(&[(name, text)]).unwrap_err();
            let message = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(message.starts_with(&format!("{name}={text:?}")), "{error}");
            assert!(message.contains(allowed), "{error}");
        }
    }
}

#[test]
fn the_aws_variable_counts_only_when_ours_is_unset() {
    let first = |config: Config| settings(&config).next().map(|row| (row.1, row.2)).unwrap();
    let alone = read(&[(AWS_NAME, "-1")]).unwrap();
    assert_eq!(first(alone), ("0".into(), Source::Variable(AWS_NAME)));
    let both = read(&[(AWS_NAME, "junk"), (EAGER_MAX_SIZE, "1k")]).unwrap();
    let ours = Source::Variable(EAGER_MAX_SIZE);
    assert_eq!(first(both.clone()), ("1024".into(), ours));
    assert_eq!(first(both.eager_max_size(7)), ("7".into(), Source::Builder));
    assert_eq!(first(read(&[]).unwrap()), ("8192".into(), Source::Default));
}

#[test]
fn the_peer_timeout_takes_a_unit_bare_seconds_or_a_word() {
    let cases = [
        ("3s", 3000),
        (" 1M 500MS", 60_500),
        ("0", 0),
        ("0s", 0),
        ("Off", 0),
        ("never", 0),
        ("infinite", 0),
        ("-1", 0),
        ("120", 120_000),
        ("0.5", 500),
        ("on", 30_000),
    ];
    for (text, millis) in cases {
        let expected = (millis > 0).then(|| Duration::from_millis(millis));
        let config = read(&[(PEER_TIMEOUT, text)]).unwrap();
        assert_eq!(config.values().unwrap().peer_timeout, expected, "{text:?}");
    }
}

#[test]
fn an_empty_variable_is_unset_and_auto_is_the_default() {
    let defaults = format!("{:?}", Config::new());
    for setting in &SETTINGS {
        for blank in ["", " \r", "\"\""] {
            let config = read(&[(setting.name, blank)]).unwrap();
            assert!(settings(&config).all(|(.., source)| source == Source::Default));
        }
        let auto = format!("{:?}", read(&[(setting.name, "auto")]).unwrap());
        assert_eq!(auto != defaults, setting.is_free_text, "{}", setting.name);
    }
    let fallen_back = read(&[(EAGER_MAX_SIZE, ""), (AWS_NAME, "1k")]).unwrap();
    assert_eq!(fallen_back.values.eager_max_size, 1024);
}

#[test]
fn a_bad_builder_value_is_an_error_and_not_clamped() {
    let cases = [
        (
            Config::new().eager_max_size((1 << 20) + 1),
            "eager_max_size",
        ),
        (Config::new().rails(0), "rails"),
        (Config::new().rails(5), "rails"),
        (Config::new().provider("tcp\0"), "provider"),
        (Config::new().devices("^"), "devices"),
        (
            Config::new().peer_timeout(Some(Duration::MAX)),
            "peer_timeout",
        ),
    ];
    for (config, method) in cases {
        let error = config.values().err().expect(method);
        assert!(error.to_string().starts_with(method), "{error}");
    }
    let edge = Config::new().eager_max_size(1 << 20).rails(4);
    assert!(edge.peer_timeout(Some(Duration::ZERO)).values().is_ok());
}

#[test]
fn bytes_that_are_not_text_are_refused_and_the_token_is_never_shown() {
    let garbled = |name| {
        let value = OsString::from_vec(b"hunter2\xff".to_vec());
        let outcome = Config::from_lookup(|wanted| (wanted == name).then(|| value.clone()));
        outcome.unwrap_err().to_string()
    };
    assert!(garbled(EAGER_MAX_SIZE).starts_with("FABWIRE_EAGER_MAX_SIZE (not UTF-8)"));
    assert!(garbled(TOKEN).contains(TOKEN) && !garbled(TOKEN).contains("hunter2"));

    let config = read(&[(TOKEN, "hunter2")]).unwrap();
    assert_eq!(config.values.bootstrap_token.as_deref(), Some("hunter2"));
    assert!(!format!("{config:?}").contains("hunter2"));
}

#[test]
fn an_unknown_name_gets_a_suggestion_only_if_a_setting_is_near() {
    for (name, nearest) in [
        ("FABWIRE_EAGER", EAGER_MAX_SIZE),
        ("FABWIRE_MAX_EAGER_SIZE", EAGER_MAX_SIZE),
        ("FABWIRE_PROVIDR", table::PROVIDER),
        ("FABWIRE_TIMEOUT", PEER_TIMEOUT),
        ("FABWIRE_EAGER_LIMIT", EAGER_MAX_SIZE),
        ("FABWIRE_NUM_RAILS", table::RAILS),
        ("FABWIRE_TOKEN", TOKEN),
        ("fabwire_rails", table::RAILS),
    ] {
        let warning = warning_for(name).unwrap();
        assert!(warning.ends_with(&format!("mean {nearest}?")), "{warning}");
    }
    for far in [
        "",
        "DEBUG",
        "HOME",
        "LOG_LEVEL",
        "VERSION",
        "RANKS",
        "PLUGIN",
        "É",
    ] {
        let warning = warning_for(&format!("FABWIRE_{far}")).unwrap();
        assert!(warning.ends_with("lists the settings"), "{warning}");
    }
    assert_eq!(warning_for(EAGER_MAX_SIZE), None);
    assert_eq!(warning_for("PATH"), None);
}

#[test]
fn the_manual_holds_the_settings_table() {
    let rows = SETTINGS.iter().map(|setting| {
        let (name, help, allowed) = (setting.name, setting.help, setting.allowed);
        let default = setting.display(&Values::default());
        format!("| `{name}` | {default} | {help} | {allowed} |\n")
    });
    let table = format!("|---|\n{}\n", rows.collect::<String>());
    let manual = include_str!("../../docs/settings.md");
    assert!(manual.contains(&table), "docs/settings.md needs:\n{table}");
}
