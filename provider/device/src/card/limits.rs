//! What the device reports and enforces. `docs/direct-device.md` lists these.

pub use ferroce_engine::qp::{MAX_INLINE as INLINE, MAX_SGE as SGES};

pub const CONTEXTS: u32 = 4096;
/// Lower numbers are those of management QPs.
pub const FIRST_QP: u32 = 17;
pub const QPS: u32 = 1 << 18;
/// Of each other kind of object, in one context.
pub const OBJECTS: u32 = 1 << 18;
/// A context takes its keys a page of the table at a time.
pub const KEYS_IN_A_BLOCK: u32 = 64;
/// Regions and windows together.
pub const KEYS: u32 = ferroce_engine::key::COUNT - KEYS_IN_A_BLOCK;
pub const QUEUE_DEPTH: u32 = 1 << 20;
pub const CQES: u32 = (1 << 22) - 1;
pub const READS: u32 = 128;
pub const GROUPS: u32 = 8192;
pub const GROUP_MEMBERS: u32 = 256;
