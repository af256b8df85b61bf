//! `enable` and `disable`: which provider the machine's programs get.
//!
//! libibverbs reads its folder in the file system's own order, so a file of ours beats
//! rxe.driver only by luck. Within one file, though, a later line always loads first. So each
//! file that names a stock software provider gets a line at its end, and stock stays the fallback.

use crate::{
    library::Library,
    manage,
    system::{
        distribution::{Package, how_to_install},
        entries, read_if_present, write_atomically,
    },
};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    path::{Path, PathBuf},
};

pub const STOCK_PROVIDERS: Package = Package::new("ibverbs-providers", "libibverbs");
const SYSTEM_FOLDER: &str = "/etc/libibverbs.d";
/// Where an rdma-core built from source looks.
const LOCAL_FOLDER: &str = "/usr/local/etc/libibverbs.d";
/// Folders once given to --config-dir, one a line.
const OTHER_FOLDERS: &str = "/etc/ferroce/config-dirs";
/// Keeps package upgrades from undoing `disable`.
const DISABLED: &str = "/etc/ferroce/disabled";
const OWN_FILE: &str = "ferroce.driver";
/// It starts with a newline so that taking it out restores a file that ended without one.
const MARK: &[u8] = b"\n# The next line is ferroce's. `ferroce disable` takes it out.\n";
const MADE_FOLDER: &str = "# ferroce made this folder.\n";

fn other_folders() -> Result<Vec<PathBuf>> {
    let listed = read_if_present(OTHER_FOLDERS)?.unwrap_or_default();
    Ok(String::from_utf8_lossy(&listed)
        .lines()
        .filter(|line| line.starts_with('/'))
        .map(PathBuf::from)
        .collect())
}

fn folders() -> Result<Vec<PathBuf>> {
    let others = [LOCAL_FOLDER.into()].into_iter().chain(other_folders()?);
    Ok([SYSTEM_FOLDER.into()]
        .into_iter()
        .chain(others.filter(|folder: &PathBuf| folder.is_dir()))
        .collect())
}

/// libibverbs reads every regular file, whatever its name.
fn other_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    entries(folder)
        .into_iter()
        .filter(|path| path.is_file() && !path.ends_with(OWN_FILE))
}

fn drivers(config: &[u8]) -> Vec<String> {
    let named = |line: &str| {
        line.trim_start()
            .strip_prefix("driver")?
            .split_whitespace()
            .next()
            .map(str::to_owned)
    };
    String::from_utf8_lossy(config)
        .lines()
        .filter_map(named)
        .collect()
}

/// A driver is named as NAME or as /FOLDER/libNAME.
fn is_driver(named: &str, name: &str) -> bool {
    named == name || named.ends_with(&format!("/lib{name}"))
}

/// Whether some configuration file names this provider.
pub fn configured(name: &str) -> bool {
    let folders = folders().unwrap_or_else(|_| vec![SYSTEM_FOLDER.into(), LOCAL_FOLDER.into()]);
    let files = folders.into_iter().flat_map(entries);
    files
        .flat_map(|file| drivers(&fs::read(file).unwrap_or_default()))
        .any(|named| is_driver(&named, name))
}

fn without_ours(config: &[u8]) -> Vec<u8> {
    let Some(start) = config.windows(MARK.len()).position(|window| window == MARK) else {
        return config.to_vec();
    };
    let (before, after) = (&config[..start], &config[start + MARK.len()..]);
    let line = after
        .split_inclusive(|byte| *byte == b'\n')
        .next()
        .unwrap_or_default();
    let ours = drivers(line)
        .iter()
        .any(|named| is_driver(named, "ferroce"));
    let after = if ours { &after[line.len()..] } else { after };
    let joint: &[u8] = if after.is_empty() || before.ends_with(b"\n") {
        b""
    } else {
        b"\n"
    };
    without_ours(&[before, joint, after].concat())
}

fn with_ours(config: &[u8], line: &str) -> Vec<u8> {
    let config = without_ours(config);
    let is_stock = |named: &String| is_driver(named, "rxe") || is_driver(named, "siw");
    if drivers(&config).iter().any(is_stock) {
        [&config, MARK, line.as_bytes()].concat()
    } else {
        config
    }
}

fn edit(file: &Path, change: impl Fn(&[u8]) -> Vec<u8>) -> Result<()> {
    let old = read_if_present(file)?.unwrap_or_default();
    let new = change(&old);
    if new == old {
        Ok(())
    } else {
        write_atomically(file, &new)
    }
}

fn made_by_us(folder: &Path) -> bool {
    fs::read_to_string(folder.join(OWN_FILE)).is_ok_and(|text| text.contains(MADE_FOLDER))
}

fn enable_in(folder: &Path, driver: &Path) -> Result<()> {
    let line = format!("driver {}\n", driver.display());
    let note = if made_by_us(folder) || !folder.exists() {
        MADE_FOLDER
    } else {
        ""
    };
    edit(&folder.join(OWN_FILE), |_| {
        format!("{note}{line}").into_bytes()
    })?;
    other_files(folder).try_for_each(|file| edit(&file, |config| with_ours(config, &line)))
}

fn disable_in(folder: &Path) -> Result<()> {
    other_files(folder).try_for_each(|file| edit(&file, without_ours))?;
    let made = made_by_us(folder);
    remove_if_present(&folder.join(OWN_FILE))?;
    if made && entries(folder).is_empty() {
        fs::remove_dir(folder)?;
    }
    Ok(())
}

fn remove_if_present(file: &Path) -> Result<()> {
    if file.exists() {
        fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
    }
    Ok(())
}

pub fn enable(config_dir: Option<&Path>, by_package: bool) -> Result<()> {
    let _lock = manage::lock("choosing the provider")?;
    if by_package && Path::new(DISABLED).exists() {
        return Ok(());
    }
    if let Some(folder) = config_dir {
        ensure!(
            folder.is_dir(),
            "{} is not a folder; name the libibverbs.d of your rdma-core",
            folder.display()
        );
    }
    let driver = Library::find()?.driver_for_machine()?;
    if let Some(folder) = config_dir.map(Path::canonicalize).transpose()?
        && !folders()?.contains(&folder)
    {
        edit(Path::new(OTHER_FOLDERS), |old| {
            [old, format!("{}\n", folder.display()).as_bytes()].concat()
        })?;
    }
    for folder in folders()? {
        enable_in(&folder, &driver)?;
        if !by_package {
            println!(
                "ferroce is first in {}, for programs that start from now on",
                folder.display()
            );
        }
    }
    remove_if_present(Path::new(DISABLED))
}

pub fn disable(by_package: bool) -> Result<()> {
    let _lock = manage::lock("choosing the provider")?;
    folders()?
        .iter()
        .try_for_each(|folder| disable_in(folder))?;
    if by_package {
        return Ok(());
    }
    write_atomically(
        Path::new(DISABLED),
        b"# While this file exists, package upgrades do not enable ferroce.\n",
    )?;
    if configured("rxe") {
        println!("stock providers serve programs that start from now on");
    } else {
        let install = how_to_install(&[STOCK_PROVIDERS]);
        println!("ferroce is disabled, and no stock provider is installed; to get one: {install}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = "driver /usr/lib/libibverbs/libferroce\n";

    #[test]
    fn our_line_goes_last_once_and_comes_out_whole() {
        let configs: [&[u8]; 5] = [
            b"driver rxe\n",
            b"driver siw",
            b"# caf\xe9\n\tdriver  rxe\n\n",
            b"driver /src/build/lib/librxe\n",
            b"driver rxe\ndriver mlx5\n",
        ];
        for config in configs {
            let enabled = with_ours(&with_ours(config, "driver /old/libferroce\n"), LINE);
            assert_eq!(enabled, [config, MARK, LINE.as_bytes()].concat());
            assert_eq!(without_ours(&enabled), config);
        }
    }

    #[test]
    fn other_providers_files_are_left_alone() {
        for config in [&b"driver mlx5\n"[..], b"# driver rxe\n", b""] {
            assert_eq!(with_ours(config, LINE), config);
        }
    }

    #[test]
    fn lines_typed_after_ours_survive() {
        let edited = [with_ours(b"driver rxe", LINE), b"driver mine\n".to_vec()].concat();
        assert_eq!(without_ours(&edited), b"driver rxe\ndriver mine\n");
        let ours_deleted = [b"driver rxe\n", MARK, b"driver mine\n"].concat();
        assert_eq!(without_ours(&ours_deleted), b"driver rxe\ndriver mine\n");
    }

    #[test]
    fn a_folder_goes_only_if_we_made_it() {
        let root = tempfile::tempdir().unwrap();
        let (absent, empty) = (root.path().join("absent"), root.path().join("empty"));
        fs::create_dir(&empty).unwrap();
        for folder in [&absent, &absent, &empty] {
            enable_in(folder, Path::new("/lib/libferroce")).unwrap();
            assert_eq!(
                drivers(&fs::read(folder.join(OWN_FILE)).unwrap()),
                ["/lib/libferroce"]
            );
        }
        disable_in(&absent).unwrap();
        disable_in(&empty).unwrap();
        assert!(entries(&empty).is_empty());
        assert_eq!(entries(root.path()), [empty]);
    }
}
