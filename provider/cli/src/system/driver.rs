//! The kernel's two software drivers.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    /// Soft-RoCE: RoCE v2 over UDP
    Rxe,
    /// SoftiWARP: iWARP over TCP
    Siw,
}

impl Driver {
    pub const ALL: [Self; 2] = [Self::Rxe, Self::Siw];

    pub fn module(self) -> &'static str {
        match self {
            Self::Rxe => "rdma_rxe",
            Self::Siw => "siw",
        }
    }
}

impl fmt::Display for Driver {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Rxe => "rxe",
            Self::Siw => "siw",
        })
    }
}
