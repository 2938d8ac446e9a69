//! One end of a connection: registrations, sends, receives and their requests.

use std::ffi::c_int;
use std::mem;
use std::ptr::null_mut;

use fabwire::internal::abi::{Code, MAX_GROUP, Opaque, PTR_HOST};
use parking_lot::Mutex;

use super::{CallError, Net, checked};

/// A sending or a receiving comm. Closing it first deregisters what is left, as NCCL does.
pub struct Comm {
    net: Net,
    raw: Opaque,
    sends: bool,
    registrations: Mutex<Vec<Registration>>,
}

// SAFETY: NCCL calls into one comm from its service thread and its progress thread at once.
unsafe impl Send for Comm {}
// SAFETY: as above. The data calls leave their own rule to their callers.
unsafe impl Sync for Comm {}

/// A plugin's name for a range registered on one comm.
#[derive(Clone, Copy, PartialEq)]
pub struct Registration(Opaque);

// SAFETY: it is only a name, which NCCL too passes between threads.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

/// The memory of one send, or of one buffer of a receive.
#[derive(Clone, Copy)]
pub struct Span {
    pub data: *mut u8,
    pub len: usize,
    pub tag: c_int,
    pub registration: Registration,
}

/// A send or a receive that was posted. Dropping it abandons it, as an abort does.
pub struct Request {
    raw: Opaque,
    test: unsafe extern "C" fn(Opaque, *mut c_int, *mut c_int) -> Code,
    done: bool,
    sizes: [c_int; MAX_GROUP],
}

impl Comm {
    pub(super) fn adopt(net: &Net, raw: Opaque, sends: bool) -> Option<Self> {
        (!raw.is_null()).then(|| Self {
            net: net.clone(),
            raw,
            sends,
            registrations: Mutex::default(),
        })
    }

    /// Registers host memory.
    ///
    /// # Safety
    /// The range stays mapped until it is deregistered or the comm is closed.
    pub unsafe fn register(&self, data: *mut u8, len: usize) -> Result<Registration, CallError> {
        let plugin = self.net.plugin();
        let (slot, mut raw) = (plugin.table.reg_mr, null_mut());
        // SAFETY: the signature is this version's, and the caller vouches for the range.
        let code = unsafe {
            match plugin.version {
                ..=7 => (slot.v6)(self.raw, data.cast(), narrow(len), PTR_HOST, &mut raw),
                8.. => (slot.v8)(self.raw, data.cast(), len, PTR_HOST, &mut raw),
            }
        };
        checked("regMr", code)?;
        self.registrations.lock().push(Registration(raw));
        Ok(Registration(raw))
    }

    /// Ends a registration of this comm. Any other is ignored.
    pub fn deregister(&self, registration: Registration) -> Result<(), CallError> {
        let mut live = self.registrations.lock();
        let Some(index) = live.iter().rposition(|&each| each == registration) else {
            return Ok(());
        };
        live.swap_remove(index);
        drop(live);
        // SAFETY: the comm is open, and the registration was live on it.
        let code = unsafe { (self.net.plugin().table.dereg_mr)(self.raw, registration.0) };
        checked("deregMr", code)
    }

    /// Posts a send. `None` means that nothing was posted: try again.
    ///
    /// # Safety
    /// This is a sending comm, and one thread at a time posts and tests on it. The span is
    /// within a live registration of it, or empty, and is left alone until the request is done.
    /// The request is not tested after the comm is closed.
    #[inline]
    pub unsafe fn isend(&self, span: Span) -> Result<Option<Request>, CallError> {
        let plugin = self.net.plugin();
        let (slot, mut raw) = (plugin.table.isend, null_mut());
        let (data, len, tag, mr) = (span.data.cast(), span.len, span.tag, span.registration.0);
        // SAFETY: the signature is this version's, and the caller vouches for the rest.
        let code = unsafe {
            match plugin.version {
                ..=8 => (slot.v6)(self.raw, data, narrow(len), tag, mr, &mut raw),
                9 => (slot.v9)(self.raw, data, len, tag, mr, &mut raw),
                10.. => (slot.v10)(self.raw, data, len, tag, mr, null_mut(), &mut raw),
            }
        };
        checked("isend", code).map(|()| self.request(raw))
    }

    /// Posts one receive of 1 to 8 buffers. `None` means that nothing was posted: try again.
    ///
    /// # Safety
    /// As for [`Self::isend`], on a receiving comm.
    #[inline]
    pub unsafe fn irecv(&self, spans: &[Span]) -> Result<Option<Request>, CallError> {
        let [mut data, mut mrs, mut events] = [[null_mut(); MAX_GROUP]; 3];
        let (mut lens, mut tags) = ([0; MAX_GROUP], [0; MAX_GROUP]);
        for (index, span) in spans.iter().enumerate() {
            (data[index], lens[index]) = (span.data.cast(), span.len);
            (tags[index], mrs[index]) = (span.tag, span.registration.0);
        }
        let (data, tags, mrs) = (data.as_mut_ptr(), tags.as_mut_ptr(), mrs.as_mut_ptr());

        let plugin = self.net.plugin();
        let (slot, comm, count) = (plugin.table.irecv, self.raw, spans.len() as c_int);
        let mut raw = null_mut();
        // SAFETY: the signature is this version's, and the arrays outlive the call.
        let code = unsafe {
            match plugin.version {
                ..=8 => {
                    let mut lens = lens.map(narrow);
                    (slot.v6)(comm, count, data, lens.as_mut_ptr(), tags, mrs, &mut raw)
                }
                9 => (slot.v9)(comm, count, data, lens.as_mut_ptr(), tags, mrs, &mut raw),
                10.. => {
                    let (lens, events) = (lens.as_mut_ptr(), events.as_mut_ptr());
                    (slot.v10)(comm, count, data, lens, tags, mrs, events, &mut raw)
                }
            }
        };
        checked("irecv", code).map(|()| self.request(raw))
    }

    #[inline]
    fn request(&self, raw: Opaque) -> Option<Request> {
        (!raw.is_null()).then(|| Request {
            raw,
            test: self.net.plugin().table.test,
            done: false,
            sizes: [-1; MAX_GROUP],
        })
    }

    pub fn close(mut self) -> Result<(), CallError> {
        self.close_once()
    }

    /// Leaves the comm open for good, for `finalize` to reclaim.
    pub fn abandon(mut self) {
        self.raw = null_mut();
    }

    fn close_once(&mut self) -> Result<(), CallError> {
        if self.raw.is_null() {
            return Ok(());
        }
        let left = self.registrations.get_mut().clone();
        let deregistered = left.into_iter().try_for_each(|each| self.deregister(each));
        let table = &self.net.plugin().table;
        let (call, close) = match self.sends {
            true => ("closeSend", table.close_send),
            false => ("closeRecv", table.close_recv),
        };
        // SAFETY: the comm is open, and is not used again.
        let code = unsafe { close(mem::replace(&mut self.raw, null_mut())) };
        deregistered.and(checked(call, code))
    }
}

impl Drop for Comm {
    fn drop(&mut self) {
        let _ = self.close_once();
    }
}

impl Request {
    /// Drives the plugin, and says whether the request is done.
    #[inline]
    pub fn test(&mut self) -> Result<bool, CallError> {
        if !self.done {
            let mut done = 0;
            // SAFETY: the request is open, and its poster promised that its comm is too.
            let code = unsafe { (self.test)(self.raw, &mut done, self.sizes.as_mut_ptr()) };
            checked("test", code)?;
            self.done = done != 0;
        }
        Ok(self.done)
    }

    /// The size that the plugin reported for a buffer of a done request, or -1 if it gave none.
    #[inline]
    pub fn size(&self, buffer: usize) -> c_int {
        self.sizes[buffer]
    }
}

/// Old versions take sizes as `int`. One that does not fit becomes -1, and never a smaller size.
#[inline]
fn narrow(len: usize) -> c_int {
    len.try_into().unwrap_or(-1)
}
