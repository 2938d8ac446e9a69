//! The wire format.

use proptest::prelude::*;

use super::*;
use crate::bootstrap::Member;
use crate::bootstrap::members::Change;
use crate::bootstrap::wire::{HEADER, Identity, Reply, Request};

fn requests() -> Vec<Request> {
    let member = Member::named("name", "host");
    let join = |identity| Request::Join {
        identity,
        timeout: BRIEF,
    };
    vec![
        Request::Hello {
            token: "t".into(),
            job: "j".into(),
        },
        join(Identity::Ranked {
            rank: 1,
            world_size: 2,
        }),
        join(Identity::Member { name: "a".into() }),
        Request::Barrier,
        Request::Gather(vec![1, 2, 3]),
        Request::Check,
        Request::Change(Change::Set(vec![member.clone(); 2])),
        Request::Change(Change::Add(member)),
        Request::Change(Change::Remove("a".into())),
        Request::Members,
    ]
}

#[test]
fn a_request_decodes_only_when_it_is_whole() {
    for request in requests() {
        let body = &request.encode()[HEADER..];
        assert_eq!(Request::decode(body), Some(request));
        assert_eq!(Request::decode(&[body, &[0]].concat()), None);
        assert!((0..body.len()).all(|len| Request::decode(&body[..len]).is_none()));
    }
}

#[test]
fn the_greeting_keeps_its_layout() {
    let number = |number: u64| number.to_le_bytes();
    let expected = [
        &number(34)[..],
        &[0],
        &number(17),
        b"fabwire bootstrap",
        &number(7),
    ];
    assert_eq!(Request::OtherVersion(7).encode(), expected.concat());
}

proptest! {
    #[test]
    fn damaged_bytes_are_refused_or_mean_just_what_they_say(
        request in prop::sample::select(requests()),
        position: prop::sample::Index,
        byte: u8,
    ) {
        let mut body = request.encode().split_off(HEADER);
        *position.get_mut(&mut body) = byte;
        match Request::decode(&body) {
            None | Some(Request::OtherVersion(_)) => {}
            Some(decoded) => prop_assert_eq!(&decoded.encode()[HEADER..], &body),
        }
        match Reply::decode(&body) {
            None | Some(Reply::Failed(_)) => {}
            Some(decoded) => prop_assert_eq!(&decoded.encode()[HEADER..], &body),
        }
    }
}
