//! Types and constants from the system's RDMA headers.
#![allow(dead_code, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all)]

include!(concat!(env!("OUT_DIR"), "/rdma.rs"));
