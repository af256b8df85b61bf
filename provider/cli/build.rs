//! Reads the public headers of the kernel's RDMA netlink and of libibverbs.

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    bindgen::builder()
        .header_contents(
            "rdma.h",
            "#include <infiniband/verbs.h>\n#include <rdma/rdma_netlink.h>\n",
        )
        .allowlist_type("rdma_nldev_(attr|command)|rdma_driver_id")
        .allowlist_type("ibv_(port_attr|qp_attr|qp_attr_mask|qp_init_attr|access_flags|send_flags)")
        .allowlist_var("RDMA_NL_NLDEV")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate_comments(false)
        .generate()
        .map_err(|error| format!("{error}: install libibverbs-dev (Fedora: rdma-core-devel)"))?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("rdma.rs"))?;
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
