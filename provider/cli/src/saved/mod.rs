//! The saved list of devices. docs/devices.md gives its format.

mod entry;

pub use entry::{Entry, check_netdev, device_name};

use crate::system::{
    device::Device, driver::Driver, interface::Interface, read_if_present, write_atomically,
};
use anyhow::{Result, ensure};
use entry::parse;
use std::{collections::HashSet, path::Path};

pub const PATH: &str = "/etc/ferroce/devices";
const RXE_CFG_PATH: &str = "/var/lib/rxe/rxe";
const HEADING: &str = "# RDMA devices that ferroce makes at boot: INTERFACE [rxe|siw [NAME]]";

/// Keeps the bytes, so that a rewrite preserves comments and lines that do not parse.
#[derive(Clone)]
struct Line {
    bytes: Vec<u8>,
    parsed: Result<Option<Entry>, String>,
}

impl Line {
    fn new(bytes: &[u8]) -> Self {
        let parsed = parse(&String::from_utf8_lossy(bytes)).map_err(|error| error.to_string());
        Self {
            bytes: bytes.to_vec(),
            parsed,
        }
    }

    fn entry(&self) -> Option<&Entry> {
        self.parsed.as_ref().ok()?.as_ref()
    }
}

#[derive(Clone, Default)]
pub struct SavedList {
    lines: Vec<Line>,
    /// It differs from the file.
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

impl SavedList {
    /// Until there is a list of ours, the one that rxe_cfg left stands in for it.
    pub fn load() -> Result<Self> {
        match read_if_present(PATH)? {
            Some(bytes) => Self::parse(&bytes),
            None => Self::from_rxe_cfg(&read_if_present(RXE_CFG_PATH)?.unwrap_or_default()),
        }
    }

    /// For commands that do not change the list, and can do their work without it.
    pub fn load_or_warn() -> Option<Self> {
        let list = Self::load().inspect_err(|error| eprintln!("ferroce: warning: {error:#}"));
        list.ok()
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(
            !bytes.contains(&0),
            "{PATH} holds NUL bytes, as UTF-16 does: save it as UTF-8"
        );
        let mut list = Self::default();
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
        let mut seen = HashSet::new();
        let all = self.lines.iter().filter_map(Line::entry);
        all.filter(|entry| seen.insert((&entry.netdev, entry.driver.module())))
            .cloned()
            .collect()
    }

    pub fn find(&self, interface: &Interface, driver: Driver) -> Option<&Entry> {
        self.lines
            .iter()
            .filter_map(Line::entry)
            .find(|entry| entry.is_for(interface, driver))
    }

    pub fn has(&self, device: &Device) -> bool {
        self.entries().iter().any(|entry| entry.describes(device))
    }

    /// The entries that describe none of these devices.
    pub fn absent(&self, devices: &[Device]) -> Vec<Entry> {
        let mut entries = self.entries();
        entries.retain(|entry| !devices.iter().any(|device| entry.describes(device)));
        entries
    }

    pub fn require_valid(&self) -> Result<()> {
        let line_errors = self.line_errors();
        ensure!(
            line_errors.is_empty(),
            "{}",
            line_errors.join("\nferroce: ")
        );
        Ok(())
    }

    pub fn warn(&self) {
        for message in self.line_errors() {
            eprintln!("ferroce: warning: {message}");
        }
    }

    pub fn owner_of(&self, name: &str) -> Option<&Entry> {
        self.lines
            .iter()
            .filter_map(Line::entry)
            .find(|entry| entry.is_named(name))
    }

    /// One message for each line that cannot be read.
    pub fn line_errors(&self) -> Vec<String> {
        let message = |(line, number): (&Line, usize)| {
            Some(format!(
                "{PATH}, line {number}: {}",
                line.parsed.as_ref().err()?
            ))
        };
        self.lines.iter().zip(1..).filter_map(message).collect()
    }

    /// Adds the entry, or updates the line for its interface and type.
    pub fn remember(&mut self, entry: &Entry) {
        let same_device = |line: &&mut Line| {
            line.entry()
                .is_some_and(|old| old.netdev == entry.netdev && old.driver == entry.driver)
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

    /// Writes this list back over a changed copy that has been stored.
    pub fn store_again(&mut self) -> Result<()> {
        self.changed = true;
        self.store()
    }

    /// The caller must have held `manage::lock` since before `load`.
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
            assert_eq!(SavedList::parse(bytes).unwrap().line_errors(), [""; 0]);
        }
    }

    #[test]
    fn a_bad_line_is_named_and_costs_no_other() {
        let text = b"eth0 rxe0\neth1\neth2 rxe a/b\neth3 rxe x y\neth4:1\n";
        assert_eq!(read(text), ["eth1 rxe"]);
        let line_errors = SavedList::parse(text).unwrap().line_errors();
        let causes = [
            "line 1: the type is \"rxe0\"",
            "line 3: \"a/b\"",
            "line 4: \"y\"",
            "line 5: \"eth4:1",
        ];
        assert_eq!(line_errors.len(), causes.len());
        assert!(
            line_errors
                .iter()
                .zip(causes)
                .all(|(said, cause)| said.contains(cause)),
            "{line_errors:?}"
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
