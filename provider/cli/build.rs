//! `cargo install` copies the command alone, so a release build carries the libraries in it.
//! `make` builds them beside the command instead, and turns the `bundle` feature off.

use std::{env, error::Error, path::PathBuf, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rustc-check-cfg=cfg(bundled)");
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_BUNDLE").is_none() || env::var("PROFILE")? != "release" {
        return Ok(());
    }
    for source in [
        "..",
        "../../abi",
        "../../build.rs",
        "../../Cargo.toml",
        "../../Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={source}");
    }
    // Stable cargo cannot hand one package's cdylib to another, so this is a build of its own.
    let (folder, target) = (PathBuf::from(env::var("OUT_DIR")?), env::var("TARGET")?);
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--release", "--locked", "--target", &target])
        .args([
            "-p",
            "ferroce",
            "-p",
            "ferroce-preload",
            "-p",
            "ferroce-check",
        ])
        .envs([
            ("CARGO_TARGET_DIR", &folder),
            ("CARGO_BUILD_BUILD_DIR", &folder),
        ])
        .status()?;
    if !status.success() {
        return Err(format!("building the libraries: {status}").into());
    }
    println!("cargo::rustc-cfg=bundled");
    println!(
        "cargo::rustc-env=LIBRARIES={}",
        folder.join(target).join("release").display()
    );
    Ok(())
}
