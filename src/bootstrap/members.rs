//! A job's list of members, and the changes to it.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use super::refusal;
use super::wire::{MAX_WORKERS, check_name};
use crate::{Error, Result};

/// One worker in a job's list. It is written `HOST` or `NAME=HOST`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    name: String,
    host: String,
}

impl Member {
    /// A member that goes by the name of its host.
    pub fn new(host: &str) -> Self {
        Self::named(host, host)
    }

    /// A member with a name of its own, as it needs when it shares its host with another.
    pub fn named(name: &str, host: &str) -> Self {
        let (name, host) = (name.to_owned(), host.to_owned());
        Self { name, host }
    }

    /// The name, which is unique in its job.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host on which the member runs. This is a label: nothing resolves it or connects to it.
    pub fn host(&self) -> &str {
        &self.host
    }

    fn check(&self) -> Result<()> {
        check_name("a member's name", &self.name)?;
        check_name("a member's host", &self.host)
    }
}

impl FromStr for Member {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, host) = text.split_once('=').unwrap_or((text, text));
        let member = Self::named(name.trim(), host.trim());
        member.check().map(|()| member)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name == self.host {
            true => f.write_str(&self.host),
            false => write!(f, "{}={}", self.name, self.host),
        }
    }
}

/// A job's members at one time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Membership {
    /// 1 for the first list, and one more after each change. 0 if no list was ever set.
    pub rendezvous_id: u64,
    /// The members, in the order of their ranks.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Change {
    Set(Vec<Member>),
    Add(Member),
    Remove(String),
}

impl Change {
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Set(members) => check_list(members),
            Self::Add(member) => member.check(),
            Self::Remove(name) => check_name("a member's name", name),
        }
    }
}

fn check_list(members: &[Member]) -> Result<()> {
    if members.len() > MAX_WORKERS {
        let count = members.len();
        return Err(refusal(format!(
            "a job has at most {MAX_WORKERS} members, not {count}"
        )));
    }
    let mut names = HashSet::new();
    members.iter().try_for_each(|member| {
        member.check()?;
        match names.insert(member.name()) {
            true => Ok(()),
            false => Err(refusal(format!(
                "member {:?} would be listed twice; members that share a host need names of \
                 their own, as in NAME=HOST",
                member.name
            ))),
        }
    })
}

impl Membership {
    /// The rank of the member with this name, or else of the only one on this host.
    pub(super) fn rank_of(&self, name: &str) -> Result<usize> {
        if let Some(rank) = self.members.iter().position(|member| member.name == name) {
            return Ok(rank);
        }
        let mut on_host = (0..self.members.len()).filter(|&rank| self.members[rank].host == name);
        Err(refusal(match (on_host.next(), on_host.next()) {
            (Some(rank), None) => return Ok(rank),
            (Some(_), Some(_)) => format!("several members are on host {name:?}; name one of them"),
            _ if self.members.is_empty() => {
                format!("unknown member {name:?}: the job has no members; set them first")
            }
            _ => {
                let members = abridge(self.members.iter().map(Member::to_string));
                format!("unknown member {name:?}: the members are {members}")
            }
        }))
    }

    /// Makes the change, and says whether the list is now different.
    pub(super) fn apply(&mut self, change: Change) -> Result<bool> {
        let mut members = self.members.clone();
        match change {
            Change::Set(list) => members = list,
            Change::Add(member) => members.push(member),
            Change::Remove(name) => drop(members.remove(self.rank_of(&name)?)),
        }
        check_list(&members)?;
        let changed = members != self.members;
        self.members = members;
        self.rendezvous_id += u64::from(changed);
        Ok(changed)
    }
}

/// Joins items with commas, cutting short a list that nobody would read.
pub(super) fn abridge(mut items: impl Iterator<Item = String>) -> String {
    let shown = items.by_ref().take(32).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
