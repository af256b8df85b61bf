//! The saved list of devices. docs/devices.md gives its format.

use crate::system::{
    device::{Device, Driver},
    read_if_present, write_atomically,
};
use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use serde::Serialize;
use std::{fmt, path::Path};

pub const PATH: &str = "/etc/ferroce/devices";
const RXE_CFG_PATH: &str = "/var/lib/rxe/rxe";
const HEADING: &str = "# RDMA devices that ferroce makes at boot: INTERFACE [rxe|siw [NAME]]";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Entry {
    #[serde(rename = "interface")]
    pub netdev: String,
    #[serde(rename = "type")]
    pub driver: Driver,
    /// None until a line written by hand, or by rxe_cfg, first gets its device.
    pub name: Option<String>,
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.netdev, self.driver)?;
        self.name.iter().try_for_each(|name| write!(out, " {name}"))
    }
}

impl Entry {
    pub fn is_for(&self, netdev: &str, driver: Driver) -> bool {
        self.netdev == netdev && self.driver == driver
    }

    pub fn describes(&self, device: &Device) -> bool {
        device
            .netdev()
            .is_some_and(|netdev| self.is_for(netdev, device.driver))
    }
}

/// Keeps the bytes, so that comments and lines we cannot read outlive every rewrite.
struct Line {
    bytes: Vec<u8>,
    meaning: Result<Option<Entry>, String>,
}

impl Line {
    fn new(bytes: &[u8]) -> Self {
        let meaning = parse(&String::from_utf8_lossy(bytes)).map_err(|error| error.to_string());
        Self {
            bytes: bytes.to_vec(),
            meaning,
        }
    }

    fn entry(&self) -> Option<&Entry> {
        self.meaning.as_ref().ok()?.as_ref()
    }
}

pub struct SavedList {
    lines: Vec<Line>,
    /// What is on disk differs.
    changed: bool,
}

/// Whether systemd has the unit that makes the saved devices at boot.
pub fn restored_at_boot() -> bool {
    let folders = ["/etc", "/usr/local/lib", "/usr/lib", "/lib"];
    folders.iter().any(|folder| {
        Path::new(folder)
            .join("systemd/system/ferroce.service")
            .exists()
    })
}

pub const HOW_TO_RESTORE: &str = "install the ferroce package, or run `sudo make install` in its checkout, or have `ferroce start` run at boot";

fn is_separator(c: char) -> bool {
    c.is_whitespace() || ",;\"'\u{feff}\u{1a}".contains(c)
}

fn parse(line: &str) -> Result<Option<Entry>> {
    let before_comment = line.split('#').next().unwrap_or_default();
    let mut words = before_comment
        .split(is_separator)
        .filter(|word| !word.is_empty());
    let Some(netdev) = words.next() else {
        return Ok(None);
    };
    check_netdev(netdev)?;
    let driver = match words.next() {
        Some(word) => Driver::from_str(word, true)
            .ok()
            .with_context(|| format!("the type is {word:?}, and must be rxe or siw"))?,
        None => Driver::Rxe,
    };
    let name = words.next().map(device_name).transpose()?;
    if let Some(extra) = words.next() {
        bail!("{extra:?} follows the device's name; start a comment with #");
    }
    Ok(Some(Entry {
        netdev: netdev.into(),
        driver,
        name,
    }))
}

/// Refuses what the kernel would, and what the list could not hold.
pub fn check_netdev(name: &str) -> Result<()> {
    let unfit = |c: char| is_separator(c) || c.is_control() || "#/:\u{fffd}".contains(c);
    ensure!(
        name.len() < libc::IFNAMSIZ && !name.contains(unfit),
        "{name:?} is not an interface name that the list can hold"
    );
    Ok(())
}

pub fn device_name(name: &str) -> Result<String> {
    let fit = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    ensure!(
        name.len() <= 63
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(fit)
            && name != "all",
        "{name:?} cannot name a device: use up to 63 letters, digits, '_', '-' and '.', a letter or digit first, and not \"all\""
    );
    Ok(name.to_owned())
}

impl SavedList {
    /// Until there is a list of ours, the one that rxe_cfg left stands in for it.
    pub fn load() -> Result<Self> {
        match read_if_present(PATH)? {
            Some(bytes) => Self::parse(&bytes),
            None => Self::from_rxe_cfg(&read_if_present(RXE_CFG_PATH)?.unwrap_or_default()),
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(
            !bytes.contains(&0),
            "{PATH} holds NUL bytes, as UTF-16 does: save it as UTF-8"
        );
        let mut list = Self {
            lines: Vec::new(),
            changed: false,
        };
        for text in bytes.split_inclusive(|byte| *byte == b'\n') {
            let text = text.strip_suffix(b"\n").unwrap_or(text);
            let text = text.strip_suffix(b"\r").unwrap_or(text);
            list.lines
                .extend(text.split(|byte| *byte == b'\r').map(Line::new));
        }
        Ok(list)
    }

    /// rxe_cfg read the first word of each line.
    fn from_rxe_cfg(bytes: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let netdevs: Vec<_> = text
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .collect();
        let mut list = Self::parse([&[HEADING][..], &netdevs].concat().join("\n").as_bytes())?;
        list.changed = !netdevs.is_empty();
        Ok(list)
    }

    /// Of two lines for one interface and type, the first counts.
    pub fn entries(&self) -> Vec<Entry> {
        let mut seen = std::collections::HashSet::new();
        let all = self.lines.iter().filter_map(Line::entry);
        all.filter(|entry| seen.insert((&entry.netdev, entry.driver.module())))
            .cloned()
            .collect()
    }

    pub fn find(&self, netdev: &str, driver: Driver) -> Option<&Entry> {
        self.lines
            .iter()
            .filter_map(Line::entry)
            .find(|entry| entry.is_for(netdev, driver))
    }

    pub fn has(&self, device: &Device) -> bool {
        self.entries().iter().any(|entry| entry.describes(device))
    }

    /// The entries that none of these devices answers to.
    pub fn absent(&self, devices: &[Device]) -> Vec<Entry> {
        let mut entries = self.entries();
        entries.retain(|entry| !devices.iter().any(|device| entry.describes(device)));
        entries
    }

    pub fn require_readable(&self) -> Result<()> {
        let complaints = self.complaints();
        ensure!(complaints.is_empty(), "{}", complaints.join("\nferroce: "));
        Ok(())
    }

    pub fn warn(&self) {
        for complaint in self.complaints() {
            eprintln!("ferroce: warning: {complaint}");
        }
    }

    pub fn owner_of(&self, name: &str) -> Option<&Entry> {
        self.lines
            .iter()
            .filter_map(Line::entry)
            .find(|entry| entry.name.as_deref() == Some(name))
    }

    /// One message for each line that cannot be read.
    pub fn complaints(&self) -> Vec<String> {
        let complaint = |(line, number): (&Line, usize)| {
            Some(format!(
                "{PATH}, line {number}: {}",
                line.meaning.as_ref().err()?
            ))
        };
        self.lines.iter().zip(1..).filter_map(complaint).collect()
    }

    /// Adds the entry, or updates the line for its interface and type.
    pub fn remember(&mut self, entry: &Entry) {
        let same_device = |line: &&mut Line| {
            line.entry()
                .is_some_and(|old| old.is_for(&entry.netdev, entry.driver))
        };
        let mut text = entry.to_string().into_bytes();
        match self.lines.iter_mut().find(same_device) {
            Some(line) if line.entry() == Some(entry) => return,
            Some(line) => {
                if let Some(comment) = line.bytes.iter().position(|byte| *byte == b'#') {
                    text.push(b' ');
                    text.extend(&line.bytes[comment..]);
                }
                *line = Line::new(&text);
            }
            None => self.lines.push(Line::new(&text)),
        }
        self.changed = true;
    }

    pub fn forget(&mut self, unwanted: impl Fn(&Entry) -> bool) {
        let before = self.lines.len();
        self.lines
            .retain(|line| !line.entry().is_some_and(&unwanted));
        self.changed |= self.lines.len() != before;
    }

    fn bytes(&self) -> Vec<u8> {
        self.lines
            .iter()
            .flat_map(|line| line.bytes.iter().chain(b"\n"))
            .copied()
            .collect()
    }

    /// The caller holds the lock that it held while loading.
    pub fn store(&mut self) -> Result<()> {
        if self.changed {
            write_atomically(Path::new(PATH), &self.bytes())?;
            self.changed = false;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Vec<String> {
        SavedList::parse(bytes)
            .unwrap()
            .entries()
            .iter()
            .map(Entry::to_string)
            .collect()
    }

    fn entry(line: &str) -> Entry {
        parse(line).unwrap().unwrap()
    }

    #[test]
    fn a_list_reads_the_same_however_it_was_typed() {
        let spellings: [&[u8]; 7] = [
            b"eth0 rxe fast\nlo siw\n",
            b"\xef\xbb\xbfeth0 rxe fast\r\n\r\nlo siw",
            b"eth0 rxe fast\rlo siw\r",
            b"# caf\xe9\n  eth0\tRXE \t fast # note\n\n lo\xc2\xa0Siw#x\n",
            b"eth0,rxe,fast\nlo;siw;\n,,\n",
            b"\"eth0\" 'rxe' \"fast\"\nlo siw\n\x1a",
            b"eth0 rxe fast\nlo siw\neth0\n",
        ];
        for bytes in spellings {
            assert_eq!(read(bytes), ["eth0 rxe fast", "lo siw"], "{bytes:?}");
            assert_eq!(SavedList::parse(bytes).unwrap().complaints(), [""; 0]);
        }
    }

    #[test]
    fn a_bad_line_is_named_and_costs_no_other() {
        let text = b"eth0 rxe0\neth1\neth2 rxe a/b\neth3 rxe x y\nsixteen-letters-\n";
        assert_eq!(read(text), ["eth1 rxe"]);
        let complaints = SavedList::parse(text).unwrap().complaints();
        let causes = [
            "line 1: the type is \"rxe0\"",
            "line 3: \"a/b\"",
            "line 4: \"y\"",
            "line 5: \"sixteen",
        ];
        assert_eq!(complaints.len(), causes.len());
        assert!(
            complaints
                .iter()
                .zip(causes)
                .all(|(said, cause)| said.contains(cause)),
            "{complaints:?}"
        );
    }

    #[test]
    fn utf16_is_refused_by_name() {
        let error = SavedList::parse(b"\xff\xfee\0t\0h\0").err().unwrap();
        assert!(error.to_string().contains("UTF-16"));
    }

    #[test]
    fn a_rewrite_keeps_comments_and_unread_lines() {
        let mut list =
            SavedList::parse(b"# caf\xe9\neth0 # uplink\neth1 what\n\neth2\neth2 rxe").unwrap();
        list.remember(&entry("eth0 rxe rxe0"));
        list.remember(&entry("eth0 siw siw0"));
        list.forget(|entry| entry.netdev == "eth2");
        assert_eq!(
            list.bytes(),
            b"# caf\xe9\neth0 rxe rxe0 # uplink\neth1 what\n\neth0 siw siw0\n"
        );
    }

    #[test]
    fn remembering_what_is_there_changes_nothing() {
        let mut list = SavedList::parse(b"eth0\tRXE rxe0\r\n").unwrap();
        list.remember(&entry("eth0 rxe rxe0"));
        list.forget(|entry| entry.netdev == "eth1");
        assert!(!list.changed);
    }

    #[test]
    fn the_list_of_rxe_cfg_is_taken_over() {
        let list = SavedList::from_rxe_cfg(b"eth1\n\n  ens3 cruft\neth1\n").unwrap();
        assert_eq!(list.entries(), [entry("eth1"), entry("ens3")]);
        assert!(list.changed);
        assert!(!SavedList::from_rxe_cfg(b"").unwrap().changed);
    }
}
