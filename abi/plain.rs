//! The types that may be handed to the kernel, or read from a ring, as bytes.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The type has no padding, and any bytes are a valid value of it.
pub trait Plain: FromBytes + IntoBytes + Immutable {}

impl<T: FromBytes + IntoBytes + Immutable> Plain for T {}
