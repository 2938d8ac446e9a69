//! Safe owners of libfabric objects, discovery and provider quirks. The only caller of `fi_*`.

mod interface;
mod sys;

pub use interface::{Access, MemoryKind};
pub(crate) use interface::{
    Capabilities, Completion, Context, Descriptor, Fabric, Local, MAX_ADDRESS_LEN, MAX_WRITE_PARTS,
    Operation, PeerAddress, Posted, Registration, Remote, Signal, Suspect,
};
