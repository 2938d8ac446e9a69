//! Joins the protocol to a fabric. From the bottom up:
//!
//! - [`rails`], [`packet_pool`], [`operations`] and [`route`] hold what the provider works with,
//!   and [`network`] holds them together.
//! - [`writes`], [`packets`], [`transmit`], [`receive`], [`device_copy`], [`memory`] and
//!   [`dead_peers`] each do one job on a `Network`.
//! - [`core`] has the data calls. Above it are [`at_once`], [`completions`], [`cancelling`],
//!   [`copied_sends`], [`registering`], [`timers`], [`stalls`], [`watching`] and [`closing`]. They
//!   have no lock, thread or clock, so the model tests can drive them.
//! - [`shared`] adds the lock and the clock, and [`progress_thread`] the thread. [`raw`] is what the
//!   public API and the NCCL plugin call, and [`waiting`] lets the public API sleep.
//! - [`survey`] reads an engine for the stats file.

mod at_once;
mod bell;
mod blocks;
mod cancelling;
mod closing;
mod completions;
mod copied_sends;
mod copy;
mod core;
mod dead_peers;
mod device_copy;
pub(crate) mod identity;
mod memory;
mod network;
mod operations;
mod pace;
mod packet_pool;
mod packets;
mod progress_thread;
mod rails;
pub(crate) mod raw;
mod receive;
mod registering;
mod route;
mod shared;
mod stalls;
mod storage;
mod survey;
#[cfg(test)]
mod tests;
mod timers;
mod transmit;
pub(crate) mod waiting;
mod watchers;
mod watching;
mod writes;
