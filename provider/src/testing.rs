//! What the unit tests share: fixed seeds, and a file that stands in for the device.

use std::fs::File;
use std::os::fd::AsRawFd;

use proptest::test_runner::{Config, RngSeed};

use crate::kernel::Kernel;
use crate::request::{Operands, Request};

pub fn seeded() -> Config {
    Config {
        rng_seed: RngSeed::Fixed(4791),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Rings can be mapped from it. It takes no commands.
pub struct FakeDevice(File);

impl FakeDevice {
    pub fn new() -> Self {
        let file = tempfile::tempfile().unwrap();
        file.set_len(1 << 26).unwrap();
        Self(file)
    }

    pub fn kernel(&self) -> Kernel {
        Kernel::new(self.0.as_raw_fd(), 0)
    }
}

pub fn request(wr_id: u64, opcode: u32) -> Request {
    Request {
        wr_id,
        opcode,
        flags: 0,
        imm_or_rkey: 0,
        operands: Operands::None,
    }
}
