//! What `bench`, `tune`, `links` and `check` are built on.
//!
//! | Part | Modules |
//! |---|---|
//! | Ranks | A [`team`] meets through the bootstrap service, and each rank surveys its [`site`]. Every copy of this program is started as a [`process`]. |
//! | Memory | [`memory`] maps the pages, and [`payload`] says what they must hold. |
//! | Traffic | [`traffic`] runs a [`workload`] over any [`link`], and checks what arrives. |
//! | Comparisons | Rank 0's [`session`] gives each [`contender`] its own [`worker`] processes, and the [`method`] times them in turns. |
//! | Reports | [`statistics`], and the parts of every [`report`]. |

pub mod contender;
pub mod cores;
mod lineup;
pub mod link;
pub mod memory;
pub mod method;
pub mod payload;
pub mod process;
pub mod report;
pub mod session;
pub mod site;
pub mod statistics;
pub mod team;
pub mod traffic;
pub mod worker;
pub mod workload;
