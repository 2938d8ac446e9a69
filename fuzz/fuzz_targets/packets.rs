//! Any packets at all, from an open peer with live channels.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| fabwire::fuzz_packets(script));
