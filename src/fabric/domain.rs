//! Opens a domain with its fabric, and keeps spare ones where opening is harmful.
//!
//! Before libfabric 2.0, `efa` allocates and frees GPU memory in every `fi_domain`, and leaks a
//! descriptor. Freeing waits for the running kernels, and NCCL connects while kernels wait for
//! the network. So there, domains are opened ahead and used again. Each still serves one endpoint
//! at a time, so that no communicator waits for another, or is harmed by another's dead peer.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;

use super::failure::{check, make};
use super::gpu::Driver;
use super::info::{Info, libfabric_version};
use super::sys;
use crate::error::Result;

/// The most spare domains that are opened ahead for one device. A host has up to 32 devices, of
/// which a process uses few, and each domain costs a descriptor.
#[cfg(feature = "nccl")]
const MOST_OPENED_AHEAD: usize = 4;

/// A domain that is dropped without [`Domain::close`] is leaked.
pub(super) struct Domain {
    pub fabric: *mut sys::fid_fabric,
    pub domain: *mut sys::fid_domain,
    /// Some providers keep pointers into this `fi_info`.
    info: Info,
    /// A clone of [`Stock::token`], while the domain is in use.
    token: Option<Arc<()>>,
}

// SAFETY: under FI_THREAD_DOMAIN any thread may call, one at a time, and a domain has one user.
unsafe impl Send for Domain {}

/// The domains of one kind.
struct Stock {
    kind: Kind,
    spares: Vec<Domain>,
    /// Each domain in use holds a clone, so the reference count tells how many are in use.
    token: Arc<()>,
}

/// The process, the device, and whether `FI_HMEM` was asked for. A forked child must leave its
/// parent's domains alone.
type Kind = (u32, String, bool);

static STOCKS: Mutex<Vec<Stock>> = Mutex::new(Vec::new());

/// The [`Kind`] of `info`'s domains, if such domains are kept as spares.
fn kept_kind(info: &Info) -> Option<Kind> {
    let is_kept = info.provider().is_efa_protocol()
        && libfabric_version() < (2, 0)
        && matches!(Driver::get(), Ok(Driver::Cuda(_)));
    let (process, has_hmem) = (std::process::id(), info.offers_device_memory());
    is_kept.then(|| (process, info.device_name(), has_hmem))
}

fn with_stock<T>(kind: Kind, action: impl FnOnce(&mut Stock) -> T) -> T {
    let mut stocks = STOCKS.lock();
    let known = stocks.iter().position(|stock| stock.kind == kind);
    let index = known.unwrap_or_else(|| {
        let (spares, token) = Default::default();
        stocks.push(Stock {
            kind,
            spares,
            token,
        });
        stocks.len() - 1
    });
    action(&mut stocks[index])
}

/// Opens spare domains, where they are kept, until `endpoints` can be open at once.
#[cfg(feature = "nccl")]
pub(super) fn open_ahead(info: &Info, endpoints: usize) -> Result<()> {
    let is_short = |stock: &mut Stock| {
        let in_use = Arc::strong_count(&stock.token) - 1;
        stock.spares.len() < endpoints.saturating_sub(in_use).clamp(1, MOST_OPENED_AHEAD)
    };
    while kept_kind(info).is_some_and(|kind| with_stock(kind, is_short)) {
        Domain::create(info)?.close()?;
    }
    Ok(())
}

impl Domain {
    pub fn open(info: &Info) -> Result<Self> {
        let take = |stock: &mut Stock| (stock.spares.pop(), stock.token.clone());
        let (spare, token) = kept_kind(info).map(|kind| with_stock(kind, take)).unzip();
        let domain = spare.flatten().map_or_else(|| Self::create(info), Ok)?;
        Ok(Self { token, ..domain })
    }

    fn create(offer: &Info) -> Result<Self> {
        let provider = &offer.provider();
        let info = offer.duplicate()?;
        // SAFETY: the entry is valid, and `fabric` is open until it is closed here.
        unsafe {
            let fabric = make(provider, "fi_fabric", |out| {
                sys::fi_fabric(info.general().fabric_attr, out, null_mut())
            })?;
            let domain = make(provider, "fi_domain", |out| {
                sys::fi_domain(fabric, info.as_ptr(), out, null_mut())
            });
            Ok(Self {
                fabric,
                domain: domain.inspect_err(|_| _ = sys::fi_close(fabric.cast()))?,
                info,
                token: None,
            })
        }
    }

    /// Closes the domain, or keeps it as a spare. Everything that was opened in it must be closed.
    pub fn close(mut self) -> Result<()> {
        if let Some(kind) = kept_kind(&self.info) {
            self.token = None;
            with_stock(kind, |stock| stock.spares.push(self));
            return Ok(());
        }
        let provider = &self.info.provider();
        // SAFETY: both are open, and no other pointer to them is left.
        unsafe {
            let result = sys::fi_close(self.domain.cast());
            check(provider, "fi_close of the domain", result)?;
            let result = sys::fi_close(self.fabric.cast());
            check(provider, "fi_close of the fabric", result)
        }
    }
}
