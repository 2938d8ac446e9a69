//! A limit that runs out is named, with the way to raise it.

use std::fs::File;

use fabwire::{Engine, ErrorKind};

use crate::processes::{PATIENCE, alone, pair};
use crate::traffic::*;

#[test]
fn running_out_of_descriptors_names_the_limit_and_passes() {
    let over_tcp = || config().provider("tcp").devices("=lo");
    pair(
        |peer| {
            let engine = open_with(over_tcp());
            let limit = libc::rlimit {
                rlim_cur: 200,
                rlim_max: 200,
            };
            // SAFETY: it only reads `limit`.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
            let config = over_tcp();
            let hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
            for error in [
                Engine::open(&config).unwrap_err(),
                Engine::open_on(engine.devices(), &config).unwrap_err(),
                engine
                    .connect(&peer.hear())
                    .and_then(|mut c| c.wait(PATIENCE))
                    .unwrap_err(),
            ] {
                assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
                let message = error.to_string();
                assert!(
                    message.contains("200") && message.contains("ulimit -n"),
                    "{error}"
                );
            }
            drop(hoard);
            exchange(&engine, peer, &[8, LARGE]);
        },
        |line| {
            let engine = open_with(over_tcp());
            let listener = engine.listen().unwrap();
            line.say(listener.handle());
            exchange(&engine, line, &[8, LARGE]);
        },
    );
}

#[test]
fn the_257th_peer_on_shm_names_the_limit() {
    alone(|| {
        let open_shm = || open_with(config().provider("shm").eager_max_size(0));
        let hub = open_shm();
        let listeners = [(); 257].map(|()| open_shm().listen().unwrap());
        let connect_to =
            |listener: &fabwire::Listener| hub.connect(&listener.handle())?.wait(PATIENCE);
        let senders = Vec::from_iter(listeners[..256].iter().map(|l| connect_to(l).unwrap()));
        let error = connect_to(&listeners[256]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        let message = error.to_string();
        assert!(
            message.contains("256") && message.contains("FABWIRE_PROVIDER"),
            "{error}"
        );
        drop(senders);
    });
}
