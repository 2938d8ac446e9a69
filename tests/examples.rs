//! The examples that need no launcher, as a user starts them: with no argument.

#[path = "support/ranks.rs"]
mod ranks;

use ranks::{example, on_loopback, run};

fn check(name: &str, expected: &str) {
    for limit in [None, Some("0")] {
        let mut command = on_loopback(example(name));
        command.envs(limit.map(|limit| ("FABWIRE_EAGER_MAX_SIZE", limit)));
        assert_eq!(run(&mut command).output().trim(), expected);
    }
}

#[test]
fn the_server_answers_a_hundred_clients() {
    check("server", "served 600 requests of 100 clients");
}

#[test]
fn impatient_tokio_clients_lose_no_reply() {
    check("tokio", "20 clients got 5 replies each");
}
