//! Finding libferroce.so, and the names under which libibverbs loads it.

pub use crate::bundle::{CHECK_HOOKS, FILE, PRELOAD};
use crate::{bundle, cache, system::write_atomically};
use anyhow::{Context, Result, ensure};
use ferroce_abi::libibverbs::provider_link_names;
use std::{
    env::{self, consts::ARCH},
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

/// libibverbs appends `-rdmavN.so` to a driver's name, where N is its private ABI.
pub const DRIVER: &str = "libferroce";
const PROVIDER_FOLDER: &str = "libibverbs";

#[derive(Hash, serde::Deserialize, serde::Serialize)]
pub struct Library(PathBuf);

impl Library {
    pub fn find() -> Result<Self> {
        if let Some(named) = env::var_os("FERROCE_LIBRARY").map(PathBuf::from) {
            ensure!(
                named.is_file(),
                "FERROCE_LIBRARY is {}, which is not a file",
                named.display()
            );
            return Ok(Self(named.canonicalize()?));
        }
        if let Some(unpacked) = bundle::unpack()? {
            return Ok(Self(unpacked.join(FILE)));
        }
        let program = env::current_exe().context("cannot read /proc/self/exe")?;
        let beside = program.parent().unwrap_or(Path::new("/"));
        let prefixes = [beside.join(".."), "/usr/local".into(), "/usr".into()];
        let folders = [
            format!("lib/{ARCH}-linux-gnu"),
            "lib64".into(),
            "lib".into(),
        ];
        let installed = prefixes.iter().flat_map(|prefix| {
            folders
                .iter()
                .map(move |lib| prefix.join(lib).join(PROVIDER_FOLDER))
        });
        let mut candidates = [beside.to_owned()]
            .into_iter()
            .chain(installed)
            .map(|folder| folder.join(FILE));
        let found = candidates.find(|file| file.is_file()).with_context(|| {
            format!(
                "cannot find {FILE}\n  fix: copy libferroce*.so from target/release to {}, or set FERROCE_LIBRARY \
                 to its path, or run `sudo make install` in the checkout",
                beside.display()
            )
        })?;
        Ok(Self(found.canonicalize()?))
    }

    pub fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(Path::new("/"))
    }

    /// The library that leads programs to the direct device.
    pub fn preload(&self) -> Result<PathBuf> {
        self.companion(PRELOAD)
    }

    /// The library that `ferroce check` preloads, by a path that `LD_PRELOAD` can hold.
    pub fn check_hooks(&self) -> Result<PathBuf> {
        let file = self.companion(CHECK_HOOKS)?;
        if cache::is_listable(&file) {
            return Ok(file);
        }
        let link = |folder: &Path| Ok(symlink(&file, folder.join(CHECK_HOOKS))?);
        Ok(cache::loadable("check", &file, link)?.join(CHECK_HOOKS))
    }

    fn companion(&self, name: &str) -> Result<PathBuf> {
        let file = self.folder().join(name);
        ensure!(
            file.is_file(),
            "cannot find {}; it belongs beside {FILE}",
            file.display()
        );
        Ok(file)
    }

    /// Whether libibverbs can load it from where it lies.
    fn loadable_in_place(&self) -> bool {
        let ours = |link: PathBuf| link.canonicalize().is_ok_and(|target| target == self.0);
        links(self.folder()).all(ours) && cache::is_listable(self.folder())
    }

    /// Makes the links in `folder`, and returns the driver name that leads to them.
    pub fn link_from(&self, folder: &Path) -> Result<PathBuf> {
        for link in links(folder) {
            match symlink(&self.0, &link) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made.with_context(|| format!("cannot make {}", link.display()))?,
            }
        }
        Ok(driver_name(folder))
    }

    /// A driver name for this user's programs.
    pub fn driver_for_user(&self) -> Result<PathBuf> {
        if self.loadable_in_place() {
            return Ok(driver_name(self.folder()));
        }
        let folder = cache::loadable("links", self, |folder| self.link_from(folder).map(drop))?;
        Ok(driver_name(&folder))
    }

    /// A driver name for every user's programs. A library in a build tree is copied first:
    /// the tree may be cleaned, and other users may be unable to read it, or able to write it.
    pub fn driver_for_machine(&self) -> Result<PathBuf> {
        if self.folder().ends_with(PROVIDER_FOLDER) && self.loadable_in_place() {
            return Ok(driver_name(self.folder()));
        }
        let copy = Self(Path::new("/usr/local/lib").join(PROVIDER_FOLDER).join(FILE));
        write_atomically(&copy.0, &fs::read(&self.0)?)?;
        println!("copied {} to {}", self.0.display(), copy.0.display());
        copy.link_from(copy.folder())
    }
}

fn links(folder: &Path) -> impl Iterator<Item = PathBuf> {
    provider_link_names().map(move |name| folder.join(name))
}

pub fn driver_name(folder: &Path) -> PathBuf {
    folder.join(DRIVER)
}
