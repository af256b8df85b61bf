//! Races in other people's code, which no provider can mend. Only these are tried again.

use anyhow::Result;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const MOST_RETRIES: u32 = 5;

struct Race {
    name: &'static str,
    /// What the program or the kernel prints when it loses.
    sign: &'static str,
    retries: AtomicU32,
}

static RACES: [Race; 4] = [
    // With -R, the client can be ready for its second connection before the server listens.
    Race {
        name: "perftest connected before its server listened",
        sign: "Failed to connect RDMA CM events",
        retries: AtomicU32::new(0),
    },
    // The server sends first, which siw refuses if it reads that together with the MPA reply.
    Race {
        name: "siw refused ucmatose's first send",
        sign: "cmatose: event: RDMA_CM_EVENT_CONNECT_ERROR, error: -22",
        retries: AtomicU32::new(0),
    },
    // `siw_qp_sq_proc_tx` fails a send that has left, if the peer closes before it looks again.
    Race {
        name: "siw failed perftest's last send",
        sign: "Bad wc status 2\n Unable to write",
        retries: AtomicU32::new(0),
    },
    // A booting kernel patches its code by way of a breakpoint, which the other processor can go on seeing.
    Race {
        name: "QEMU ran stale code in a boot",
        sign: "int3: 0000 [#1]",
        retries: AtomicU32::new(0),
    },
];

pub fn retry_after_known_races<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..MOST_RETRIES {
        let error = match attempt() {
            Err(error) => error,
            done => return done,
        };
        let text = format!("{error:#}");
        let race = (RACES.iter().find(|race| text.contains(race.sign))).ok_or(error)?;
        race.retries.fetch_add(1, Relaxed);
        print!("(trying again: {}) ", race.name);
    }
    attempt()
}

pub fn print_retries() {
    for race in &RACES {
        println!(
            "retries because {}: {}",
            race.name,
            race.retries.load(Relaxed)
        );
    }
}
