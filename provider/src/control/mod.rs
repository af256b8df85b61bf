//! The verbs objects and their rules, shared by the drivers.
//!
//! Each object starts with the structure that C sees, so one pointer serves both, and is counted:
//! the program holds one reference, and so does each object that depends on it.

pub mod ah;
pub mod context;
pub mod cq;
pub mod failure;
pub mod last_wqe;
pub mod mr;
pub mod mw;
pub mod object;
pub mod pd;
pub mod qp;
pub mod qp_attr;
pub mod query;
pub mod srq;
