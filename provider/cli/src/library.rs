//! Finding libferroce.so, and the names under which libibverbs loads it.

use crate::system::write_atomically;
use anyhow::{Context, Result, ensure};
use std::{
    env::{self, consts::ARCH},
    ffi::OsString,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, symlink},
    path::{Path, PathBuf},
};

const FILE: &str = "libferroce.so";
/// libibverbs appends `-rdmavN.so` to a driver's name, where N is its private ABI.
const PRIVATE_ABIS: [u32; 5] = [34, 57, 59, 64, 65];
const PROVIDER_FOLDER: &str = "libibverbs";

#[derive(serde::Deserialize, serde::Serialize)]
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
        let program = env::current_exe()?;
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
                "cannot find {FILE} (cargo install copies the command only)\n  fix: in a checkout, run `cargo build --release`, \
                 then copy target/release/{FILE} to {} or set FERROCE_LIBRARY to its path; or run `sudo make install` there",
                beside.display()
            )
        })?;
        Ok(Self(found.canonicalize()?))
    }

    pub fn folder(&self) -> &Path {
        self.0.parent().unwrap_or(Path::new("/"))
    }

    /// Whether libibverbs can load it from where it lies. Its lists end a name at these characters.
    fn loadable_in_place(&self) -> bool {
        let ours = |link: PathBuf| link.canonicalize().is_ok_and(|target| target == self.0);
        links(self.folder()).all(ours)
            && !self
                .folder()
                .to_string_lossy()
                .contains([':', ';', ' ', '\t', '\n'])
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
        let mut path_hash = DefaultHasher::new();
        self.0.hash(&mut path_hash);
        let folder = cache_folder()?.join(format!("links/{:x}", path_hash.finish()));
        fs::create_dir_all(&folder)?;
        self.link_from(&folder)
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
    PRIVATE_ABIS
        .iter()
        .map(move |abi| folder.join(format!("libferroce-rdmav{abi}.so")))
}

pub fn driver_name(folder: &Path) -> PathBuf {
    folder.join("libferroce")
}

/// The variables that put one program on ferroce, ahead of the drivers already named.
pub fn environment(driver: &Path, direct: bool) -> Vec<(OsString, OsString)> {
    let mut drivers = driver.as_os_str().to_owned();
    let named = ["RDMAV_DRIVERS", "IBV_DRIVERS"]
        .into_iter()
        .find_map(env::var_os);
    if let Some(others) = named.filter(|others| !others.is_empty()) {
        drivers.push(":");
        drivers.push(others);
    }
    let mut variables = vec![("RDMAV_DRIVERS".into(), drivers)];
    variables.extend(direct.then(|| ("FERROCE_DIRECT".into(), "1".into())));
    variables
}

/// This user's folder for what ferroce can make or fetch again.
pub fn cache_folder() -> Result<PathBuf> {
    let user = nix::unistd::geteuid().as_raw();
    let variable = |name| {
        env::var_os(name)
            .filter(|value| !value.is_empty())
            .map(PathBuf::from)
    };
    let owned = |folder: &Path| fs::metadata(folder).is_ok_and(|found| found.uid() == user);
    let folder = variable("FERROCE_CACHE")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("ferroce")))
        .or_else(|| {
            Some(
                variable("HOME")
                    .filter(|home| owned(home))?
                    .join(".cache/ferroce"),
            )
        })
        .unwrap_or_else(|| env::temp_dir().join(format!("ferroce-{user}")));
    let made = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(&folder);
    made.with_context(|| {
        format!(
            "cannot make {}; set FERROCE_CACHE to a folder of yours",
            folder.display()
        )
    })?;
    // Code is loaded from here, so it must not be a folder that somebody else laid out.
    ensure!(
        owned(&folder) && (!folder.is_symlink() || fs::symlink_metadata(&folder)?.uid() == user),
        "{} belongs to another user; set FERROCE_CACHE to a folder of yours",
        folder.display()
    );
    Ok(folder.canonicalize()?)
}
