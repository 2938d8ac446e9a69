//! Any bytes or text as a handle. What is accepted must come back unchanged.

#![no_main]

use fabwire::{ErrorKind, Handle, Result};

fn check(parsed: Result<Handle>) -> Option<[u8; Handle::LEN]> {
    match parsed {
        Ok(handle) => {
            assert_eq!(handle.to_string().parse::<Handle>().unwrap(), handle);
            assert!(format!("{handle:?}").is_ascii());
            Some(handle.to_bytes())
        }
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidHandle);
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(String::from_utf8_lossy(bytes).parse());

    // A fuzzer cannot guess the checksum, so it gets a right one too.
    let mut sealed = bytes.to_vec();
    sealed.resize(Handle::LEN - size_of::<u32>(), 0);
    sealed.extend(crc32fast::hash(&sealed).to_le_bytes());
    for bytes in [bytes, &sealed] {
        assert!(check(Handle::from_bytes(bytes)).is_none_or(|again| again == bytes));
    }
});
