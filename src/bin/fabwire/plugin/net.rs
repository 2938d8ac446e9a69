//! An initialised plugin: its devices, and the making of connections.

use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

use fabwire::internal::abi::{Code, CommConfig, HANDLE_LEN, Identity, Link, MembersV12, Opaque};

use super::logger::logger;
use super::{CallError, Comm, Plugin, checked};

/// What `listen` gives to the connecting side. `connect` may keep its state in it, so every
/// retry needs the same one, at the same address.
pub type Handle = [u8; HANDLE_LEN];

/// What fills memory that NCCL hands over uninitialised.
const GARBAGE: u8 = 0xA5;
const DEFAULT_CONFIG: CommConfig = CommConfig { traffic_class: -1 };

/// A plugin as one NCCL communicator sees it. It is finalised with its last clone and comm.
#[derive(Clone)]
pub struct Net(Arc<Context>);

struct Context {
    plugin: Plugin,
    /// `None` once finalised. Before version 11 it is null.
    raw: Option<Opaque>,
}

// SAFETY: NCCL uses a context from several threads at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// The properties that every version has.
#[derive(Debug)]
pub struct Properties {
    pub name: Option<String>,
    pub pci_path: Option<String>,
    pub ptr_support: c_int,
    pub max_recvs: c_int,
}

/// Waits for one connection.
pub struct Listener {
    net: Net,
    raw: Opaque,
    pub handle: Handle,
}

impl Plugin {
    pub fn init(&self) -> Result<Net, CallError> {
        let (init, logger) = (self.table.init, Some(logger()));
        let (mut raw, mut config) = (null_mut(), DEFAULT_CONFIG);
        // SAFETY: the signature is this version's, and the pointers are to live locals.
        let code = unsafe {
            match self.version {
                ..=9 => (init.v6)(logger),
                10 => (init.v10)(logger, null_mut()),
                11.. => (init.v11)(&mut raw, 1, &mut config, logger, null_mut()),
            }
        };
        checked("init", code)?;
        let (plugin, raw) = (self.clone(), Some(raw));
        Ok(Net(Arc::new(Context { plugin, raw })))
    }
}

impl Net {
    #[inline]
    pub fn plugin(&self) -> &Plugin {
        &self.0.plugin
    }

    fn raw(&self) -> Opaque {
        self.0.raw.unwrap_or(null_mut())
    }

    /// How many devices there are.
    pub fn devices(&self) -> Result<c_int, CallError> {
        let mut count = 0;
        // SAFETY: the pointer is to a live local.
        let code = unsafe { (self.plugin().table.devices)(&mut count) };
        checked("devices", code).map(|()| count)
    }

    pub fn properties(&self, device: c_int) -> Result<Properties, CallError> {
        /// # Safety
        /// `call` is a plugin's `getProperties`, and `P` holds only numbers and raw pointers.
        unsafe fn get<P>(
            call: unsafe extern "C" fn(c_int, *mut P) -> Code,
            device: c_int,
        ) -> Result<P, CallError> {
            let mut out = MaybeUninit::zeroed();
            // SAFETY: the caller's promises; zeroes are a valid `P`.
            unsafe {
                checked("getProperties", call(device, out.as_mut_ptr())).map(|()| out.assume_init())
            }
        }
        macro_rules! common {
            ($all:expr) => {{
                let all = $all;
                (all.identity, all.ptr_support, all.link)
            }};
        }
        let text = |text: *const c_char| {
            // SAFETY: a plugin's strings live as long as it is loaded.
            (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
        };

        let slot = self.plugin().table.get_properties;
        // SAFETY: the signature is this version's.
        let (identity, ptr_support, link): (Identity, c_int, Link) = unsafe {
            match self.plugin().version {
                ..=6 => common!(get(slot.v6, device)?),
                7 => common!(get(slot.v7, device)?.v6),
                8 => common!(get(slot.v8, device)?),
                9..=10 => common!(get(slot.v9, device)?.head),
                11 => common!(get(slot.v11, device)?.v9.head),
                12.. => common!(get(slot.v12, device)?.head),
            }
        };
        Ok(Properties {
            name: text(identity.name),
            pci_path: text(identity.pci_path),
            ptr_support,
            max_recvs: link.max_recvs,
        })
    }

    /// Fuses up to four devices into a new one. `None` if the plugin does not offer that.
    pub fn fuse(&self, devices: &[c_int]) -> Result<Option<c_int>, CallError> {
        let Some(make) = self.plugin().table.make_v_device else {
            return Ok(None);
        };
        // The shorter list of versions 9 to 11 is a prefix of this one.
        let mut members = MembersV12 {
            count: devices.len() as c_int,
            devices: [0; 8],
        };
        members.devices[..devices.len()].copy_from_slice(devices);
        let mut fused = -1;
        // SAFETY: the pointers are to live locals.
        let code = unsafe { make(&mut fused, (&raw mut members).cast()) };
        checked("makeVDevice", code).map(|()| Some(fused))
    }

    pub fn listen(&self, device: c_int) -> Result<Listener, CallError> {
        let slot = self.plugin().table.listen;
        let (mut handle, mut raw) = ([GARBAGE; HANDLE_LEN], null_mut());
        let bytes = handle.as_mut_ptr().cast();
        // SAFETY: the signature is this version's, and the pointers are to live locals.
        let code = unsafe {
            match self.plugin().version {
                ..=10 => (slot.v6)(device, bytes, &mut raw),
                11.. => (slot.v11)(self.raw(), device, bytes, &mut raw),
            }
        };
        checked("listen", code)?;
        let net = self.clone();
        Ok(Listener { net, raw, handle })
    }

    /// Gives the sending comm, or `None` to be called again. Never blocks.
    pub fn connect(&self, device: c_int, handle: &mut Handle) -> Result<Option<Comm>, CallError> {
        let slot = self.plugin().table.connect;
        let (mut raw, mut offload, mut config) = (null_mut(), null_mut(), DEFAULT_CONFIG);
        let bytes = handle.as_mut_ptr().cast();
        // SAFETY: the signature is this version's, and the pointers are to live memory.
        let code = unsafe {
            match self.plugin().version {
                ..=6 => (slot.v6)(device, bytes, &mut raw),
                7..=9 => (slot.v7)(device, bytes, &mut raw, &mut offload),
                10 => (slot.v10)(device, &mut config, bytes, &mut raw, &mut offload),
                11.. => (slot.v11)(self.raw(), device, bytes, &mut raw, &mut offload),
            }
        };
        checked("connect", code).map(|()| Comm::adopt(self, raw, true))
    }

    /// Drops this clone, and reports how `finalize` went if it was the last.
    pub fn finalize(self) -> Result<(), CallError> {
        Arc::into_inner(self.0).map_or(Ok(()), |mut context| context.finalize())
    }
}

impl Context {
    fn finalize(&mut self) -> Result<(), CallError> {
        match self.plugin.table.finalize.zip(self.raw.take()) {
            // SAFETY: the context is live, and whatever still uses it has been abandoned.
            Some((finalize, raw)) => checked("finalize", unsafe { finalize(raw) }),
            None => Ok(()),
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = self.finalize();
    }
}

// SAFETY: a listener is not tied to the thread that made it.
unsafe impl Send for Listener {}

impl Listener {
    /// Gives the receiving comm, or `None` to be called again. Never blocks.
    pub fn accept(&mut self) -> Result<Option<Comm>, CallError> {
        let plugin = self.net.plugin();
        let (mut raw, mut offload) = (null_mut(), null_mut());
        // SAFETY: the signature is this version's, and the listener is open.
        let code = unsafe {
            match plugin.version {
                ..=6 => (plugin.table.accept.v6)(self.raw, &mut raw),
                7.. => (plugin.table.accept.v7)(self.raw, &mut raw, &mut offload),
            }
        };
        checked("accept", code).map(|()| Comm::adopt(&self.net, raw, false))
    }

    /// Accepts while it connects `device` to `handle`, as a rank must whose peer does the same.
    /// Gives the sending and the receiving comm.
    pub fn accept_and_connect(
        &mut self,
        device: c_int,
        handle: &mut Handle,
    ) -> Result<[Comm; 2], CallError> {
        let (mut sender, mut receiver) = (None, None);
        loop {
            (sender, receiver) = match (sender, receiver) {
                (Some(sender), Some(receiver)) => return Ok([sender, receiver]),
                (None, None) => (self.net.connect(device, handle)?, self.accept()?),
                (None, receiver) => (self.net.connect(device, handle)?, receiver),
                (sender, None) => (sender, self.accept()?),
            };
            std::thread::yield_now();
        }
    }

    pub fn close(mut self) -> Result<(), CallError> {
        self.close_once()
    }

    /// Leaves the listener open for good, as NCCL does when it aborts during set-up.
    pub fn abandon(mut self) {
        self.raw = null_mut();
    }

    fn close_once(&mut self) -> Result<(), CallError> {
        let raw = std::mem::replace(&mut self.raw, null_mut());
        if raw.is_null() {
            return Ok(());
        }
        // SAFETY: the listener is open, and is not used again.
        let code = unsafe { (self.net.plugin().table.close_listen)(raw) };
        checked("closeListen", code)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = self.close_once();
    }
}
