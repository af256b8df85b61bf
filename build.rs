//! Builds the `abi` crate: reads the public headers, and checks our own declarations against them.

use std::{env, error::Error, fs, path::PathBuf};

#[path = "abi/checks.rs"]
mod checks;
#[allow(dead_code, reason = "only the layouts matter here")]
#[path = "abi/cm.rs"]
mod cm;
#[allow(dead_code, reason = "only the layouts matter here")]
#[path = "abi/rxe.rs"]
mod rxe;
#[allow(dead_code, reason = "only the layouts matter here")]
#[path = "abi/siw.rs"]
mod siw;
#[allow(dead_code, reason = "only the layouts matter here")]
#[path = "abi/verbs.rs"]
mod verbs;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=.");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let bindings = bindgen::builder()
        .header("headers.h")
        .allowlist_type("(ibv|verbs|ib_uverbs|uverbs|rdma_driver|rdma_nldev|rxe|siw)_.*")
        .allowlist_var("(IBV|IB_UVERBS|IB_USER_VERBS|UVERBS|RDMA)_.*")
        .blocklist_type("pthread_mutex_t|pthread_cond_t|timespec")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .parse_callbacks(Box::new(bindgen::CargoCallbacks::new()))
        .generate()
        .map_err(|error| format!("{error}: install libibverbs-dev, or rdma-core-devel"))?
        .to_string();
    fs::write(out.join("bindings.rs"), &bindings)?;

    let source = out.join("layouts.c");
    fs::write(&source, checks::c_source(&|name| bindings.contains(name)))?;
    cc::Build::new()
        .file(source)
        .include(".")
        .cargo_metadata(false)
        .try_compile_intermediates()?;
    Ok(())
}
