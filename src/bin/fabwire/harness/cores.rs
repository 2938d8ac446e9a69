//! Gives each end of a measurement a core of its own, and tells when ranks must share one.

use std::collections::HashMap;
use std::io;

use serde::{Deserialize, Serialize};

/// Where a rank may run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Allowance {
    /// Equal for ranks that share a kernel, whatever their namespaces.
    pub machine: String,
    /// The first allowed CPUs, each with a name that the threads of one core share.
    cpus: Vec<(usize, String)>,
    /// How many are allowed in all.
    count: usize,
}

/// Where the ranks of a measurement run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub same_host: bool,
    /// Those of the two ends of a pair. The ranks of a collective stay where they were started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<[usize; 2]>,
    /// Whether some of them take turns on a CPU.
    #[serde(default)]
    pub shares_cpu: bool,
}

impl Allowance {
    pub fn of_this_process() -> io::Result<Self> {
        let mut set = empty_set();
        // SAFETY: the size is that of the set.
        if unsafe { libc::sched_getaffinity(0, size_of_val(&set), &mut set) } != 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: every index is within the set.
        let is_allowed = |&cpu: &usize| unsafe { libc::CPU_ISSET(cpu, &set) };
        let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
        let with_core = |cpu| {
            let siblings = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings");
            (cpu, read(&siblings))
        };
        let cpus = (0..libc::CPU_SETSIZE as usize).filter(is_allowed);
        Ok(Self {
            machine: read("/proc/sys/kernel/random/boot_id"),
            count: cpus.clone().count(),
            // Two cores are among the first few CPUs however threads are numbered.
            cpus: cpus.take(16).map(with_core).collect(),
        })
    }

    /// Whether any of `all` must take turns on a CPU, if all are busy at once.
    pub fn are_crowded<'a>(all: impl IntoIterator<Item = &'a Self>) -> bool {
        let mut users = HashMap::new();
        all.into_iter().any(|it| {
            let users = users.entry((&it.machine, &it.cpus)).or_insert(0);
            *users += 1;
            *users > it.count
        })
    }
}

impl Placement {
    /// Prefers two cores, then two threads of one core.
    pub fn choose(first: &Allowance, second: &Allowance) -> Option<Self> {
        let same_host = first.machine == second.machine;
        let pairs = first.cpus.iter();
        let pairs = pairs.flat_map(|a| second.cpus.iter().map(move |b| (a, b)));
        let (a, b) = pairs.min_by_key(|(a, b)| same_host.then_some((a.0 == b.0, a.1 == b.1)))?;
        Some(Self {
            same_host,
            cpus: Some([a.0, b.0]),
            shares_cpu: same_host && a.0 == b.0,
        })
    }
}

/// Keeps this thread, and those that it starts, on one CPU.
pub fn pin(cpu: usize) -> io::Result<()> {
    let mut set = empty_set();
    // SAFETY: `CPU_SET` checks its index, and the size is that of the set.
    let status = unsafe {
        libc::CPU_SET(cpu, &mut set);
        libc::sched_setaffinity(0, size_of_val(&set), &set)
    };
    match status {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn empty_set() -> libc::cpu_set_t {
    // SAFETY: the set is a plain array of bits.
    unsafe { std::mem::zeroed() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// CPUs 0 and 1 are one core, 2 and 3 the next.
    fn allowance(machine: &str, cpus: &[usize]) -> Allowance {
        let with_core = |&cpu: &usize| (cpu, (cpu / 2).to_string());
        Allowance {
            machine: machine.to_owned(),
            cpus: cpus.iter().map(with_core).collect(),
            count: cpus.len(),
        }
    }

    #[test]
    fn the_ends_keep_as_far_apart_as_they_are_allowed() {
        let choose = |a, b| Placement::choose(&allowance("a", a), &allowance("a", b)).unwrap();
        assert_eq!(choose(&[0, 1, 2, 3], &[0, 1, 2, 3]).cpus, Some([0, 2]));
        assert_eq!(choose(&[0, 1], &[0]).cpus, Some([1, 0]));
        assert!(choose(&[3], &[3]).shares_cpu);
    }

    #[test]
    fn ranks_are_crowded_when_they_outnumber_their_cpus() {
        let (here, there) = (allowance("a", &[0, 1]), allowance("b", &[0, 1]));
        assert!(!Allowance::are_crowded([&here, &here, &there, &there]));
        assert!(Allowance::are_crowded([&here, &here, &here]));
    }

    #[test]
    fn equal_numbers_on_two_hosts_are_two_cpus() {
        let placement = Placement::choose(&allowance("a", &[0]), &allowance("b", &[0]));
        assert!(!placement.unwrap().shares_cpu);
    }
}
