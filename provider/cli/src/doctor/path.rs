//! Finding what stops rxe between two hosts, by changing one thing at a time: port, GID, MTU.

use super::{
    Finding,
    local::{self, HEADER_BYTES},
    transfer::{self, Control, LARGE, SMALL},
};
use crate::{
    system::{device::Device, driver::Driver, gid::Gid, shell_word},
    verbs::Context,
};
use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use std::net::IpAddr;

/// What each end tells the other about itself.
#[derive(Clone, Deserialize, Serialize)]
pub struct End {
    pub address: IpAddr,
    pub driver: Driver,
    pub netdev: String,
    pub link_mtu: u32,
    pub path_mtu: u32,
    /// The GID of `address`, and the one under test. siw has neither.
    pub gids: Option<(Gid, Gid)>,
}

pub struct PathTest<'a> {
    pub control: Control,
    pub device: &'a Device,
    pub context: Context,
    pub here: End,
    pub there: End,
}

impl PathTest<'_> {
    fn attempt(&mut self, gid: Gid, path_mtu: u32, length: usize) -> Result<transfer::Outcome> {
        transfer::over_rxe(&mut self.control, &self.context, gid, path_mtu, length)
    }

    pub fn run(&mut self, findings: &mut Vec<Finding>) -> Result<()> {
        let ((right, tested), (their_right, their_tested)) = self
            .here
            .gids
            .zip(self.there.gids)
            .context("an end has no GID")?;
        let peer = self.there.address;
        let received_before = self.device.counter("rcvd_pkts");
        if let Err(cause) = self.attempt(right, 256, SMALL)? {
            let heard = self.device.counter("rcvd_pkts") != received_before;
            findings.push(self.blocked_port(&cause, heard)?);
            return Ok(());
        }
        findings.push(Finding::ok(
            "port",
            format!("UDP port 4791 is open to and from {peer}"),
        ));

        let pair = format!(
            "GID index {} ({}) here and {} ({}) on {peer}",
            tested.index, tested.address, their_tested.index, their_tested.address
        );
        let outcome = if (tested, their_tested) == (right, their_right) {
            Ok(())
        } else {
            self.attempt(tested, 256, SMALL)?
        };
        findings.push(match outcome {
            Ok(()) => Finding::ok("gid", format!("{pair} reach each other")),
            Err(cause) => {
                let dead = [(tested, &self.here), (their_tested, &self.there)]
                    .into_iter()
                    .filter(|(gid, _)| !gid.live);
                let why: String = dead
                    .map(|(gid, end)| {
                        format!(
                            "; on {}, {}",
                            end.address,
                            local::why_dead(&gid, &end.netdev)
                        )
                    })
                    .collect();
                let fix = format!(
                    "here, {}; on {peer}, index {}",
                    local::how_to_choose(right),
                    their_right.index
                );
                Finding::problem(
                    "gid",
                    format!("wrong GID: {pair} do not reach each other ({cause}){why}"),
                    fix,
                )
            }
        });
        self.test_mtu(right, findings)
    }

    fn blocked_port(&mut self, cause: &str, heard: bool) -> Result<Finding> {
        let they_heard = self.control.swap(&heard)?;
        // The listener sends only in answer, so silence there says nothing of the way back.
        let listener_heard = if self.control.is_client() {
            they_heard
        } else {
            heard
        };
        let (client, listener) = if self.control.is_client() {
            (&self.here, &self.there)
        } else {
            (&self.there, &self.here)
        };
        let (from, to) = if listener_heard {
            (listener.address, client.address)
        } else {
            (client.address, listener.address)
        };
        Ok(Finding::problem(
            "port",
            format!(
                "TCP passes, but no RDMA packet from {from} reaches {to} ({cause}): UDP port 4791 is most likely blocked"
            ),
            format!(
                "let it through on {to} and in any firewall between: sudo ufw allow 4791/udp, sudo firewall-cmd --add-port=4791/udp, or find the rule with sudo nft list ruleset"
            ),
        ))
    }

    fn test_mtu(&mut self, gid: Gid, findings: &mut Vec<Finding>) -> Result<()> {
        let describe = |end: &End| {
            format!(
                "{} on {} ({} has MTU {})",
                end.path_mtu, end.address, end.netdev, end.link_mtu
            )
        };
        let both = format!(
            "the path MTU is {} and {}",
            describe(&self.here),
            describe(&self.there)
        );
        let common = self.here.path_mtu.min(self.there.path_mtu).min(4096);
        let mut passing = None;
        for size in [4096, 2048, 1024, 512, 256]
            .into_iter()
            .filter(|size| *size <= common)
        {
            if self.attempt(gid, size, LARGE)?.is_ok() {
                passing = Some(size);
                break;
            }
        }
        let Some(passing) = passing else {
            findings.push(Finding::problem(
                "data",
                "small messages pass, but large ones fail at every MTU",
                "look for packet loss with: ip -s link",
            ));
            return Ok(());
        };
        let mismatch = |detail: String, link_mtu: u32| {
            let too_large = [&self.here, &self.there]
                .into_iter()
                .filter(|end| end.path_mtu > passing);
            let commands: Vec<_> = too_large
                .map(|end| {
                    format!(
                        "on {}: sudo ip link set {} mtu {link_mtu}",
                        end.address,
                        shell_word(&end.netdev)
                    )
                })
                .collect();
            let fix = format!(
                "{}; or give programs that path MTU (perftest -m {passing})",
                commands.join("; ")
            );
            Finding::problem(
                "mtu",
                format!("MTU mismatch: {both}{detail}, so small messages pass and large ones hang"),
                fix,
            )
        };
        findings.push(if passing < common {
            let link_mtu = if passing == 1024 {
                1500
            } else {
                passing + 2 * HEADER_BYTES
            };
            mismatch(
                format!(", but the network between them passes no more than {passing}"),
                link_mtu,
            )
        } else if self.here.path_mtu != self.there.path_mtu {
            mismatch(String::new(), self.here.link_mtu.min(self.there.link_mtu))
        } else {
            Finding::ok("mtu", &both)
        });
        findings.push(transfer::moved());
        Ok(())
    }
}
