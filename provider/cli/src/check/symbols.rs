//! From a call stack to the program's files and lines.

use addr2line::Loader;
use ferroce_events::Frame;
use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
};

/// The program's own frames that are shown.
const DEPTH: usize = 3;
const RDMA_LIBRARIES: [&str; 3] = ["libferroce", "libibverbs", "librdmacm"];
const LIBC: [&str; 1] = ["libc.so"];
/// Their inline functions are compiled into the program.
const HEADERS: [&str; 2] = ["infiniband/verbs.h", "rdma/rdma_verbs.h"];

#[derive(Clone, Eq, Hash, PartialEq, serde::Serialize)]
pub struct Location {
    pub file: Option<String>,
    pub line: Option<u32>,
    pub function: Option<String>,
    pub module: PathBuf,
    pub address: u64,
}

#[derive(Default)]
pub struct Symbols(HashMap<PathBuf, Option<Loader>>);

impl Symbols {
    pub fn resolve(&mut self, frames: &[Frame]) -> Vec<Location> {
        let is_from = |frame: &Frame, files: &[&str]| {
            let name = crate::system::file_name(&frame.file);
            files.iter().any(|it| name.starts_with(it))
        };
        // Beyond the program's frames, libc has only the start of the thread.
        let locations = (frames.iter())
            .filter(|frame| !is_from(frame, &RDMA_LIBRARIES))
            .skip_while(|frame| is_from(frame, &LIBC))
            .take_while(|frame| !is_from(frame, &LIBC))
            .flat_map(|frame| self.locate(frame));
        let in_header = |file: &str| HEADERS.iter().any(|header| file.ends_with(header));
        locations
            .filter(|it| !it.file.as_deref().is_some_and(in_header))
            .take(DEPTH)
            .collect()
    }

    /// Inlined calls first.
    fn locate(&mut self, frame: &Frame) -> Vec<Location> {
        // The call is the instruction before the return address.
        let address = frame.address.saturating_sub(1);
        let loader = self.0.entry(frame.file.clone());
        let loader = loader.or_insert_with(|| load(&frame.file)).as_ref();
        let symbol = loader.and_then(|it| it.find_symbol(address));
        let bare = Location {
            file: None,
            line: None,
            function: symbol.map(|it| addr2line::demangle_auto(it.into(), None).into()),
            module: frame.file.clone(),
            address,
        };
        let mut locations = Vec::new();
        if let Some(mut frames) = loader.and_then(|it| it.find_frames(address).ok()) {
            while let Ok(Some(frame)) = frames.next() {
                let function = frame
                    .function
                    .and_then(|it| Some(it.demangle().ok()?.into()));
                locations.push(Location {
                    file: frame
                        .location
                        .as_ref()
                        .and_then(|it| it.file)
                        .map(Into::into),
                    line: frame.location.and_then(|it| it.line),
                    function: function.or(bare.function.clone()),
                    ..bare.clone()
                });
            }
        }
        if locations.is_empty() {
            locations.push(bare);
        }
        locations
    }
}

/// Distributions keep debugging information apart, under the file's build id.
fn load(file: &Path) -> Option<Loader> {
    use object::Object;
    let separate = || {
        let cache = object::ReadCache::new(std::fs::File::open(file).ok()?);
        let id = object::File::parse(&cache).ok()?.build_id().ok()??;
        let id: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let (folder, name) = id.split_at_checked(2)?;
        Loader::new(format!("/usr/lib/debug/.build-id/{folder}/{name}.debug")).ok()
    };
    separate().or_else(|| Loader::new(file).ok())
}

impl Location {
    /// What stays the same when the compiler copies a call.
    pub fn identity(&self) -> String {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => format!("{file}:{line}"),
            _ => format!("{}+{:#x}", self.module.display(), self.address),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = PathBuf::from(self.identity());
        let here = std::env::current_dir()
            .ok()
            .filter(|it| it.parent().is_some());
        let short = here.and_then(|here| place.strip_prefix(here).ok());
        write!(f, "{}", short.unwrap_or(&place).display())?;
        self.function
            .iter()
            .try_for_each(|it| write!(f, " in {it}"))
    }
}
