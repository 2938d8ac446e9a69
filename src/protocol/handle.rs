//! The bytes that tell a sender where a listener is.

use std::fmt;
use std::str::FromStr;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::local::Local;
use super::wire::{Address, Identity, WIRE_VERSION, wire_structs};
use crate::error::{Error, ErrorKind, Result};

/// The magic, and the version after it, keep their place in every wire version.
const MAGIC: [u8; 4] = *b"FABW";

/// A handle has room only for a hash of its provider's name. An error message finds the name by
/// hashing each of these.
const KNOWN_PROVIDERS: &str = "efa efa-direct cxi verbs;ofi_rxm verbs;ofi_rxd tcp tcp;ofi_rxm net \
                               net;ofi_rxm shm sockets udp;ofi_rxd psm2 psm3 opx ucx";

wire_structs! {
    Fields {
        magic: [u8; 4],
        version: u8,
        /// A hash of the provider's name.
        provider: U16,
        engine: U64,
        listener: U64,
        nonce: U64,
        identity: Identity,
        address: Address,
    }
}

const _: () = assert!(size_of::<Fields>() + size_of::<U32>() == Handle::LEN);

/// Where a [`Listener`](crate::Listener) is. Carry it to the sender by any means, as
/// [bytes](Handle::to_bytes) or as text (`to_string` and `parse`).
///
/// Whoever has the handle can connect.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(pub(super) Fields);

impl std::hash::Hash for Handle {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.as_bytes().hash(state);
    }
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidHandle, format!("the handle {cause}"))
}

fn provider_hash(provider: &str) -> U16 {
    (crc32fast::hash(provider.as_bytes()) as u16).into()
}

impl Handle {
    /// The length of a handle in bytes.
    pub const LEN: usize = 128;

    pub(super) fn new(local: &Local, listener: u64, nonce: u64) -> Self {
        Self(Fields {
            magic: MAGIC,
            version: WIRE_VERSION,
            provider: provider_hash(&local.provider),
            engine: local.engine.into(),
            listener: listener.into(),
            nonce: nonce.into(),
            identity: local.identity,
            address: local.addresses[0],
        })
    }

    /// The handle as bytes, with a checksum.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        let (fields, checksum) = bytes.split_at_mut(size_of::<Fields>());
        fields.copy_from_slice(self.0.as_bytes());
        checksum.copy_from_slice(&crc32fast::hash(fields).to_le_bytes());
        bytes
    }

    /// Reads what [`Handle::to_bytes`] wrote.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidHandle`] for bytes that are zeroed, damaged or of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let fields = match Fields::read_from_prefix(bytes) {
            Ok((fields, _)) if bytes.len() == Self::LEN => fields,
            _ => {
                let (len, wanted) = (bytes.len(), Self::LEN);
                return Err(invalid(format!("has {len} bytes instead of {wanted}")));
            }
        };
        let handle = Self(fields);
        if bytes.iter().all(|&byte| byte == 0) {
            Err(invalid("is all zeroes: no listener has filled it in"))
        } else if fields.magic != MAGIC {
            Err(invalid(
                "is damaged, or not fabwire's: check that every process uses fabwire",
            ))
        } else if fields.version != WIRE_VERSION {
            Err(invalid(format!(
                "is of wire version {}, and this fabwire speaks version {WIRE_VERSION}: \
                 install the same fabwire on every host",
                fields.version
            )))
        } else if handle.to_bytes() != bytes || !fields.address.is_valid() {
            Err(invalid("is damaged: its checksum is wrong"))
        } else {
            Ok(handle)
        }
    }

    pub(super) fn check_provider(&self, ours: &str) -> Result<()> {
        if self.0.provider == provider_hash(ours) {
            return Ok(());
        }
        let Identity { pid, .. } = self.0.identity;
        let is_theirs = |name: &&str| self.0.provider == provider_hash(name);
        let theirs = KNOWN_PROVIDERS.split(' ').find(is_theirs);
        let theirs = theirs.map_or("another provider".into(), |name| format!("`{name}`"));
        Err(invalid(format!(
            "is from {} (pid {pid}), which uses {theirs}, while this process uses `{ours}`: \
             set FABWIRE_PROVIDER to the same value on every host",
            self.0.identity.host()
        )))
    }
}

impl fmt::Display for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.to_bytes().iter()).try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Handle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let bytes = text.trim().as_bytes().chunks(2).map(|pair| match pair {
            [high, low] => Some((digit(high)? << 4 | digit(low)?) as u8),
            _ => None,
        });
        match bytes.collect::<Option<Vec<u8>>>() {
            Some(bytes) => Self::from_bytes(&bytes),
            None => Err(invalid("is not made of pairs of hexadecimal digits")),
        }
    }
}

// The nonces stay out of logs.
impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("host", &self.0.identity.host())
            .field("pid", &self.0.identity.pid.get())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    fn sample() -> Handle {
        Handle(Fields {
            magic: MAGIC,
            version: WIRE_VERSION,
            address: Address::new(b"somewhere"),
            ..Fields::new_zeroed()
        })
    }

    #[test]
    fn bytes_and_text_give_the_handle_back() {
        assert_eq!(Handle::from_bytes(&sample().to_bytes()).unwrap(), sample());
        let text = format!(" {}\r\n", sample().to_string().to_uppercase());
        assert_eq!(text.parse::<Handle>().unwrap(), sample());
    }

    #[test]
    fn any_flipped_bit_is_noticed() {
        for bit in 0..Handle::LEN * 8 {
            let mut bytes = sample().to_bytes();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let error = Handle::from_bytes(&bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidHandle);
        }
    }

    #[test]
    fn another_wire_version_names_both() {
        let mut bytes = sample().to_bytes();
        bytes[MAGIC.len()] = 1;
        let message = Handle::from_bytes(&bytes).unwrap_err().to_string();
        assert!(message.contains("version 1") && message.contains("version 2"));
    }
}
