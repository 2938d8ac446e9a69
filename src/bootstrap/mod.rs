//! How the workers of a job find each other.
//!
//! A [`Server`] is the meeting point. Each worker describes its [`Job`], joins it, and gets a
//! [`Worker`] that knows its rank and can exchange small values with the others.
//!
//! Under `mpirun`, `torchrun` or `srun`, rank 0 hosts the server and one call does it all:
//!
//! ```
//! use fabwire::{Config, bootstrap::Job};
//!
//! let worker = Job::from_launcher(&Config::from_env()?)?.join()?;
//! let greetings = worker.all_gather(b"hello")?;
//! assert_eq!(greetings.len(), worker.world_size());
//! # Ok::<(), fabwire::Error>(())
//! ```
//!
//! A job whose workers come and go has a list of [`Member`]s instead:
//!
//! ```
//! use fabwire::bootstrap::{Job, Member, Server};
//! use fabwire::{Config, ErrorKind};
//!
//! let server = Server::start(&Config::new())?;
//! let config = Config::new().bootstrap(&server.address().to_string());
//! let job = Job::new("training", &config);
//! job.set_members(&[Member::new("node-a")])?;
//!
//! let worker = job.clone().member("node-a").join()?;
//! assert_eq!((worker.rank(), worker.world_size(), worker.rendezvous_id()), (0, 1, 1));
//!
//! job.add_member(Member::new("node-b"))?;
//! assert_eq!(worker.check().unwrap_err().kind(), ErrorKind::MembershipChanged);
//! # Ok::<(), fabwire::Error>(())
//! ```

mod address;
mod client;
mod job;
mod launcher;
mod liveness;
mod members;
mod registry;
mod server;
mod settings;
mod socket;
#[cfg(test)]
mod tests;
mod wire;
mod worker;

pub use job::Job;
pub(crate) use launcher::launched_rank;
pub use members::{Member, Membership};
pub use server::Server;
pub use worker::Worker;

use crate::{Error, ErrorKind};

fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Bootstrap, message)
}
