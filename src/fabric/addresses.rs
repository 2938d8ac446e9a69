//! An endpoint's address vector: checks addresses from the wire, and counts their users.

use std::collections::HashMap;
use std::ptr;

use super::efa;
use super::failure::check;
use super::info::Info;
use super::interface::{MAX_ADDRESS_LEN, PeerAddress, Suspect};
use super::limits::require_descriptors;
use super::objects::Objects;
use super::policy;
use super::provider::Family;
use super::seats::MAX_PEERS;
use super::shm::{self, Mailbox, Membership, Obstacle, Owner};
use super::socket::{self, Probe};
use super::sys;
use crate::error::{Error, ErrorKind, Result};

/// A tcp peer needs a socket, and two while both sides connect at once. Without those descriptors
/// the provider returns `-FI_EAGAIN` for ever.
const DESCRIPTORS_FOR_A_PEER: usize = 2;

pub(super) struct Addresses {
    own: Vec<u8>,
    are_sockets: bool,
    /// Our interface's number, for peers with link-local IPv6 addresses.
    scope: u32,
    is_efa: bool,
    /// On shm only.
    membership: Option<Membership>,
    /// Whether a peer's process is checked before each post. On shm 1.17 every send spins on a lock
    /// that the peer holds while it polls. If the peer was killed just then, a send never returns.
    watches_owners: bool,
    by_bytes: HashMap<Vec<u8>, u64>,
    entries: HashMap<u64, Entry>,
}

struct Entry {
    bytes: Vec<u8>,
    /// How many times the address is inserted.
    ///
    /// On shm an entry outlives its users while its peer is open: the provider follows the entry
    /// whenever that peer's commands arrive, without checking that the entry is still there. On EFA
    /// an entry stays for good. Removing it would restart the numbering of messages on our side
    /// only, crash when a packet to the peer times out, and fail the peer's writes to us.
    users: usize,
    mailbox: Option<Mailbox>,
    /// The peer's process. `None` unless [`Addresses::watches_owners`] is true.
    owner: Option<Owner>,
    /// The id of the peer's process, once the engine has given it. A killed process leaves its
    /// mailbox behind, so the file alone does not tell.
    local_pid: Option<u32>,
    probe: Probe,
}

/// Room for any address, aligned for any provider. Zeroes follow the address, so a provider that
/// reads it as a string finds an end.
#[repr(align(8))]
struct Padded([u8; 128]);

impl Addresses {
    pub fn new(objects: &Objects, info: &Info) -> Result<Self> {
        let provider = &objects.provider;
        let mut name = Padded([0; 128]);
        let (place, mut len) = (name.0.as_mut_ptr().cast(), name.0.len());
        // SAFETY: the endpoint is open, and the buffer has the stated length.
        let result = unsafe { sys::fi_getname(objects.endpoint.cast(), place, &mut len) };
        check(provider, "fi_getname", result)?;
        if len > MAX_ADDRESS_LEN {
            let message = format!(
                "{provider} has addresses of {len} bytes, and a handle holds {MAX_ADDRESS_LEN}"
            );
            return Err(Error::new(ErrorKind::NoDevice, message));
        }
        let own = name.0[..len].to_vec();
        Ok(Self {
            are_sockets: info.uses_socket_addresses(),
            scope: socket::scope_of(&own, &info.device_name()),
            is_efa: provider.family == Family::Efa,
            membership: (provider.family == Family::Shm)
                .then(|| Membership::join(&own))
                .transpose()?,
            watches_owners: provider.family == Family::Shm && super::libfabric_version() < (1, 22),
            own,
            by_bytes: HashMap::new(),
            entries: HashMap::new(),
        })
    }

    pub fn own(&self) -> &[u8] {
        &self.own
    }

    pub fn describe(&self, address: &[u8]) -> String {
        if let Some(socket) = socket::decode(address).filter(|_| self.are_sockets) {
            return socket.to_string();
        }
        if let Some(name) = shm::name(address) {
            return format!("/dev/shm/{name}");
        }
        if let Some(name) = efa::describe(address).filter(|_| self.is_efa) {
            return name;
        }
        let digits = address.iter().map(|byte| format!("{byte:02x}"));
        format!("0x{}", digits.collect::<String>())
    }

    /// Providers read as many bytes as their format says, so only our own format may pass.
    fn is_well_formed(&self, address: &[u8]) -> bool {
        if self.membership.is_some() {
            return address.len() <= MAX_ADDRESS_LEN && shm::name(address).is_some();
        }
        let is_reachable = |at: std::net::SocketAddr| at.port() != 0 && !at.ip().is_unspecified();
        let is_like_our_socket =
            || address[..2] == self.own[..2] && socket::decode(address).is_none_or(is_reachable);
        address.len() == self.own.len() && (!self.are_sockets || is_like_our_socket())
    }

    pub fn insert(&mut self, objects: &Objects, address: &[u8]) -> Result<PeerAddress> {
        if !self.is_well_formed(address) {
            let is_ipv6 = |address| socket::decode(address).map(|at| at.is_ipv6());
            let cure = match is_ipv6(address).zip(is_ipv6(&self.own)) {
                Some((theirs, ours)) if theirs != ours && self.are_sockets => format!(
                    ". Set {} to AF_INET6 or AF_INET on all hosts, or choose other devices with \
                     FABWIRE_DEVICES",
                    policy::family_variable(&objects.provider)
                ),
                _ => String::new(),
            };
            let own = self.describe(&self.own);
            let why = format!("is not of the same kind as ours, {own}{cure}");
            return Err(self.refuse(ErrorKind::InvalidHandle, address, &why));
        }
        let address = &match self.are_sockets {
            true => socket::with_scope(address, self.scope),
            false => address.to_vec(),
        }[..];
        self.evict(objects)?;
        let known = self.by_bytes.get(address);
        if let Some((&id, entry)) = known.and_then(|id| Some((id, self.entries.get_mut(id)?))) {
            entry.users += 1;
            return Ok(PeerAddress(id));
        }
        if objects.provider.family == Family::Tcp {
            let purpose = format!("connect to {}", self.describe(address));
            require_descriptors(DESCRIPTORS_FOR_A_PEER, &purpose)?;
        }
        let (mailbox, spelling) = self.admit_on_shm(address)?.unzip();
        let spelling = spelling.as_deref().unwrap_or(address);

        let mut padded = Padded([0; 128]);
        padded.0[..spelling.len()].copy_from_slice(spelling);
        let (bytes, mut id) = (padded.0.as_ptr().cast(), sys::NO_ADDRESS);
        // SAFETY: the vector is open, and the bytes are one address of its format.
        let count =
            unsafe { sys::fi_av_insert(objects.vector, bytes, 1, &mut id, 0, ptr::null_mut()) };
        check(&objects.provider, "fi_av_insert", count)?;
        if count != 1 || id == sys::NO_ADDRESS {
            let why = format!("was rejected by {}", objects.provider);
            return Err(self.refuse(ErrorKind::InvalidHandle, address, &why));
        }
        // Bytes that differ only in padding name an entry that is already there.
        let entry = self.entries.entry(id).or_insert_with(|| {
            self.by_bytes.insert(address.to_vec(), id);
            Entry {
                bytes: address.to_vec(),
                users: 0,
                owner: (mailbox.as_ref().filter(|_| self.watches_owners))
                    .and_then(Mailbox::watch_owner),
                mailbox,
                local_pid: None,
                probe: Probe::default(),
            }
        });
        entry.users += 1;
        Ok(PeerAddress(id))
    }

    /// On shm, checks that the peer's endpoint exists and that both sides have room for each other.
    /// The provider would accept a name that does not exist, and then mix up its table of peers.
    fn admit_on_shm(&self, address: &[u8]) -> Result<Option<(Mailbox, Vec<u8>)>> {
        let Some(membership) = &self.membership else {
            return Ok(None);
        };
        let full = |what| {
            let why = format!(
                "{what}: an shm endpoint holds at most {MAX_PEERS} peers, a limit built into \
                 libfabric. Use several engines, or set FABWIRE_PROVIDER=tcp"
            );
            self.refuse(ErrorKind::Exhausted, address, &why)
        };
        match membership.meet(address) {
            Ok(met) => Ok(Some(met)),
            Err(Obstacle::WeAreFull) => Err(full("is one too many")),
            Err(Obstacle::PeerIsFull) => Err(full("has no room for us")),
            Err(Obstacle::NotOpen) => {
                let why = "is not open on this host: the handle is stale, or from another host";
                Err(self.refuse(ErrorKind::Refused, address, why))
            }
        }
    }

    fn refuse(&self, kind: ErrorKind, address: &[u8], why: &str) -> Error {
        let address = self.describe(address);
        Error::new(kind, format!("the peer's address {address} {why}"))
    }

    pub fn remove(&mut self, objects: &Objects, peer: PeerAddress) -> Result<()> {
        let Some(entry) = self.entries.get_mut(&peer.0) else {
            return Ok(());
        };
        entry.users = entry.users.saturating_sub(1);
        entry.probe = Probe::default();
        if entry.users > 0 || matches!(objects.provider.family, Family::Shm | Family::Efa) {
            return Ok(());
        }
        self.erase(objects, peer.0)
    }

    /// Lets new peers into a full shm endpoint, if it has entries that it can do without.
    pub fn make_room(&mut self, objects: &Objects) -> Result<()> {
        match self.membership.as_ref().is_some_and(Membership::is_full) {
            true => self.evict(objects),
            false => Ok(()),
        }
    }

    /// Erases the unused shm entries whose peers have closed.
    fn evict(&mut self, objects: &Objects) -> Result<()> {
        if self.membership.is_none() {
            return Ok(());
        }
        let unused = self.entries.iter().filter(|(_, entry)| entry.users == 0);
        let is_closed = |entry: &Entry| {
            let mailbox = entry.mailbox.as_ref();
            mailbox.is_some_and(|mailbox| mailbox.is_closed(entry.local_pid))
        };
        let due: Vec<_> = (unused
            .filter(|(_, entry)| is_closed(entry))
            .map(|(&id, _)| id))
        .collect();
        due.into_iter().try_for_each(|id| self.erase(objects, id))
    }

    fn erase(&mut self, objects: &Objects, mut id: u64) -> Result<()> {
        let Some(entry) = self.entries.remove(&id) else {
            return Ok(());
        };
        self.by_bytes.remove(&entry.bytes);
        // SAFETY: the vector is open and holds the entry, to which nothing is outstanding.
        let result = unsafe { sys::fi_av_remove(objects.vector, &mut id, 1, 0) };
        check(&objects.provider, "fi_av_remove", result)?;
        match (&self.membership, &entry.mailbox) {
            (Some(membership), Some(mailbox)) => membership.forget(mailbox),
            _ => Ok(()),
        }
    }

    pub fn watches_owners(&self) -> bool {
        self.watches_owners
    }

    /// Whether handing the provider an operation on `peer` might never return.
    pub fn would_hang(&self, peer: PeerAddress) -> bool {
        let owner = || self.entries.get(&peer.0)?.owner.as_ref();
        self.watches_owners && owner().is_some_and(Owner::has_ended)
    }

    pub fn is_gone(&mut self, family: Family, suspect: Suspect) -> bool {
        let Some(entry) = self.entries.get_mut(&suspect.address.0) else {
            return false;
        };
        entry.local_pid = suspect.local_pid;
        match (&entry.mailbox, suspect.refusing_for) {
            (Some(mailbox), _) => mailbox.is_closed(suspect.local_pid),
            // While sends are taken, the connection stands and may still hold the peer's writes.
            (None, Some(time)) if family == Family::Tcp => {
                socket::decode(&entry.bytes).is_some_and(|at| entry.probe.is_refused(at, time))
            }
            (None, _) => {
                entry.probe = Probe::default();
                false
            }
        }
    }

    /// Closes `objects`, which these addresses belong to.
    pub fn close(&mut self, mut objects: Objects) -> Result<()> {
        self.entries.clear();
        match self.membership.take() {
            Some(membership) => membership.leave(objects),
            None => objects.close(),
        }
    }
}
