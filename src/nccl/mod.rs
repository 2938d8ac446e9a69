//! The NCCL net plugin: thin tables, versions 6 to 12, over one implementation.
//!
//! A call enters through `tables`, which drops the arguments that only some versions have, and then
//! `calls`, which turns pointers into references, and errors and panics into codes. The usual data
//! call takes the short way through `at_once`. Below that, `process` holds what all communicators
//! share, a `context` holds one communicator's engines and objects, and a `comm` is one end of a
//! channel.

#[cfg_attr(
    not(feature = "cli"),
    allow(dead_code, reason = "partly for the command")
)]
pub mod abi;
mod at_once;
mod calls;
mod comm;
mod context;
mod environment;
mod failure;
pub mod gpu_direct;
pub mod launch_script;
mod logger;
mod nic;
mod process;
pub mod tables;
#[cfg(test)]
mod tests;
