//! Joins the protocol to a fabric. From the bottom up:
//!
//! - [`rails`], [`packet_pool`], [`operations`] and [`route`] hold what the provider works with,
//!   and [`network`] holds them together.
//! - [`writes`], [`packets`], [`transmit`], [`receive`], [`device_copy`], [`memory`] and
//!   [`dead_peers`] each do one job on a `Network`.
//! - [`core`] has the data calls, with [`at_once`], [`completions`], [`registering`], [`timers`]
//!   and [`closing`] above it. They have no lock, thread or clock, so the model tests can drive
//!   them.
//! - [`shared`] adds the lock and the clock, [`progress_thread`] the thread, and [`raw`] is what
//!   the public API and the NCCL plugin call.

mod at_once;
mod closing;
mod completions;
mod copy;
mod core;
mod dead_peers;
mod device_copy;
mod identity;
mod memory;
mod network;
mod operations;
mod packet_pool;
mod packets;
mod progress_thread;
mod rails;
pub(crate) mod raw;
mod receive;
mod registering;
mod route;
mod shared;
mod storage;
#[cfg(test)]
mod tests;
mod timers;
mod transmit;
mod writes;
