//! The table of registered memory: what each region's keys are, and who still uses it.

use arrayvec::ArrayVec;

use super::frame::Target;
use super::ids::AnyChannel;
use super::limits::MAX_RAILS;
use super::table::{Id, Table};
use crate::error::{Error, ErrorKind, Result};

pub(crate) type RegionId = Id<Region>;

/// The index of a region that its holder keeps alive, or [`RegionIndex::NONE`] for an empty span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegionIndex(pub(super) u32);

impl RegionIndex {
    pub const NONE: Self = Self(u32::MAX);

    pub fn of(id: RegionId) -> Self {
        Self(id.index())
    }
}

/// A caller's claim that some bytes lie in a region, not checked yet. An empty range needs no
/// region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Range {
    pub region: RegionId,
    pub address: usize,
    pub len: usize,
}

impl Range {
    /// No region has this id.
    pub const NO_REGION: RegionId = Id::from_bits(0);
}

/// A [`Range`] that [`Regions::check`] has found inside its region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub address: usize,
    pub len: usize,
    pub region: RegionIndex,
    pub on_device: bool,
}

impl Span {
    const EMPTY: Self = Self {
        address: 1,
        len: 0,
        region: RegionIndex::NONE,
        on_device: false,
    };

    /// Takes the first `len` bytes off.
    #[inline]
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let front = Self { len, ..*self };
        (self.address, self.len) = (self.address + len, self.len - len);
        front
    }
}

/// A region's registration on one rail.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Keys {
    /// The provider's local descriptor.
    pub descriptor: usize,
    pub key: u64,
    /// Added to a local address, this gives the address that a peer must write to.
    pub remote_offset: u64,
}

pub(crate) struct Region {
    start: usize,
    /// 0 once the region is retired, so that no range fits.
    len: usize,
    on_device: bool,
    writable: bool,
    keys: [Keys; MAX_RAILS],
    /// How many sends, posted buffers and device copies the network may touch the region for.
    uses: usize,
    last_user: AnyChannel,
    /// The channels that have used the region since `uses` was last 0, or `None` if those are too
    /// many.
    users: Option<ArrayVec<AnyChannel, 4>>,
}

impl Region {
    pub fn new(
        (start, len): (usize, usize),
        on_device: bool,
        writable: bool,
        keys: [Keys; MAX_RAILS],
    ) -> Self {
        Self {
            start,
            len,
            on_device,
            writable,
            keys,
            uses: 0,
            last_user: AnyChannel::NONE,
            users: Some(ArrayVec::new()),
        }
    }

    #[inline(always)]
    fn holds(&self, Range { address, len, .. }: Range) -> bool {
        len <= self.len && address.wrapping_sub(self.start) <= self.len - len
    }

    #[inline(always)]
    fn span(&self, range: Range, for_writing: bool) -> Option<Span> {
        (self.holds(range) && (self.writable || !for_writing)).then_some(Span {
            address: range.address,
            len: range.len,
            region: RegionIndex::of(range.region),
            on_device: self.on_device,
        })
    }

    #[inline(always)]
    fn hold_for(&mut self, user: AnyChannel) {
        self.uses += 1;
        if self.last_user != user {
            self.add_user(user);
        }
    }

    #[cold]
    fn add_user(&mut self, user: AnyChannel) {
        self.last_user = user;
        if self.uses == 1 {
            self.users = Some(ArrayVec::new());
        }
        let add =
            |users: &mut ArrayVec<_, 4>| users.contains(&user) || users.try_push(user).is_ok();
        if !self.users.as_mut().is_some_and(add) {
            self.users = None;
        }
    }
}

#[derive(Default)]
pub(crate) struct Regions {
    table: Table<Region>,
    /// Retired regions that have lost their last use, for the engine to deregister.
    unused: Vec<RegionId>,
    /// Retired regions that are still in use.
    retiring: Vec<RegionId>,
}

#[cold]
fn refusal(region: Option<&Region>, range: Range) -> Error {
    let message = match region {
        Some(region) if region.holds(range) => "the buffer's memory is registered for sending only",
        Some(region) if region.len > 0 => "the buffer reaches outside its registration",
        _ => "the buffer has no registration, or its registration has ended",
    };
    Error::new(ErrorKind::InvalidInput, message)
}

impl Regions {
    pub fn insert(&mut self, region: Region) -> RegionId {
        self.table.insert(region)
    }

    /// Checks a range against its region. Every address that the engine touches has passed through
    /// here.
    #[inline(always)]
    pub fn find(&self, range: Range, for_writing: bool) -> Option<Span> {
        match range.len {
            0 => Some(Span::EMPTY),
            _ => self.table.get(range.region)?.span(range, for_writing),
        }
    }

    /// [`Regions::find`] for writing and [`Regions::hold_for`] in one. Gives `None` unless `user`
    /// is the channel that used the region last, and the range is not empty.
    #[inline(always)]
    pub(super) fn hold_again(&mut self, range: Range, user: AnyChannel) -> Option<Span> {
        let region = self.table.get_mut(range.region)?;
        let is_usual = region.last_user == user && range.len > 0;
        let span = region.span(range, true).filter(|_| is_usual)?;
        region.uses += 1;
        Some(span)
    }

    /// Like [`Regions::find`], with the reason for a refusal.
    #[inline]
    pub fn check(&self, range: Range, for_writing: bool) -> Result<Span> {
        (self.find(range, for_writing)).ok_or_else(|| refusal(self.table.get(range.region), range))
    }

    /// Keeps a region registered until [`Regions::release`]. `user` is the channel to abort if
    /// the region is deregistered first.
    #[inline]
    pub(super) fn hold_for(&mut self, region: RegionIndex, user: AnyChannel) {
        if let Some(region) = self.table.at(region.0) {
            region.hold_for(user);
        }
    }

    /// Like [`Regions::hold_for`], for a use that ends without any peer's help, so that there is no
    /// channel to abort.
    pub fn hold(&mut self, region: RegionIndex) {
        if let Some(region) = self.table.at(region.0) {
            region.uses += 1;
        }
    }

    #[inline]
    pub fn release(&mut self, index: RegionIndex) {
        if let Some(region) = self.table.at(index.0) {
            region.uses -= 1;
            if region.len == 0 && region.uses == 0 {
                self.remove(index);
            }
        }
    }

    #[cold]
    fn remove(&mut self, index: RegionIndex) {
        if let Some(position) = self.retiring.iter().rposition(|id| id.index() == index.0) {
            let id = self.retiring.swap_remove(position);
            self.table.remove(id);
            self.unused.push(id);
        }
    }

    /// The keys of a held region on each rail. All are zero for an empty span.
    #[inline]
    pub fn keys(&mut self, region: RegionIndex) -> &[Keys; MAX_RAILS] {
        const NONE: Keys = Keys {
            descriptor: 0,
            key: 0,
            remote_offset: 0,
        };
        (self.table.at(region.0)).map_or(&[NONE; MAX_RAILS], |region| &region.keys)
    }

    /// Allows no new request on the region. [`Regions::poll_unused`] returns the region once its
    /// last use has ended.
    pub fn retire(&mut self, id: RegionId) {
        if let Some(region) = self.table.get_mut(id).filter(|region| region.len > 0) {
            region.len = 0;
            region.uses += 1;
            self.retiring.push(id);
            self.release(RegionIndex::of(id));
        }
    }

    #[inline]
    pub fn has_unused(&self) -> bool {
        !self.unused.is_empty()
    }

    pub fn poll_unused(&mut self) -> Option<RegionId> {
        self.unused.pop()
    }

    /// The retired regions that are still in use.
    pub fn retiring(&self) -> &[RegionId] {
        &self.retiring
    }

    /// How many uses hold the region. 0 for a region that is gone.
    pub fn uses(&self, id: RegionId) -> usize {
        self.table.get(id).map_or(0, |region| region.uses)
    }

    /// Whether the region's channels can be found without a look at every channel.
    pub fn has_few_users(&self, id: RegionId) -> bool {
        self.users(id).is_some()
    }

    /// A list that includes every channel which uses the region. `None` means that any channel may
    /// use it.
    pub(super) fn users(&self, id: RegionId) -> Option<ArrayVec<AnyChannel, 4>> {
        (self.table.get(id)).map_or(Some(ArrayVec::new()), |region| region.users.clone())
    }
}

impl Keys {
    /// What a peer needs to write to `address`.
    #[inline]
    pub fn target(&self, address: usize) -> Target {
        Target {
            address: self.remote_offset.wrapping_add(address as u64).into(),
            key: self.key.into(),
        }
    }
}
