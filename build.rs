//! Builds the `abi` crate: reads the public headers, and checks our own declarations against them.

use bindgen::callbacks::{DeriveInfo, ParseCallbacks};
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

/// Lets the kernel's command structures be taken as bytes. The derives check that they can.
#[derive(Debug)]
struct PlainCommands;

impl ParseCallbacks for PlainCommands {
    fn add_derives(&self, info: &DeriveInfo<'_>) -> Vec<String> {
        let name = info.name.strip_prefix("ib_uverbs_").unwrap_or_default();
        let plain = PLAIN
            .split(' ')
            .any(|it| it == name.trim_end_matches("_resp"));
        let derives = ["FromBytes", "IntoBytes", "Immutable"]
            .iter()
            .filter(|_| plain);
        let copies = ["Clone", "Copy"].iter().filter(|_| name == "query_qp_resp");
        let derives = derives.map(|it| format!("zerocopy::{it}"));
        derives.chain(copies.map(ToString::to_string)).collect()
    }
}

/// Each with its response, if it has one.
const PLAIN: &str = "query_device ex_query_device odp_caps odp_caps__bindgen_ty_1 rss_caps tm_caps \
    cq_moderation_caps alloc_pd reg_mr rereg_mr alloc_mw create_ah ah_attr global_route resize_cq \
    req_notify_cq qp_cap qp_dest modify_qp ex_modify_qp query_qp post_send attach_mcast modify_srq query_srq \
    gid_entry async_event_desc comp_event_desc create_comp_channel destroy_cq destroy_qp destroy_srq";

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
        .parse_callbacks(Box::new(PlainCommands))
        .generate()
        .map_err(|error| format!("{error}: install libibverbs-dev, or rdma-core-devel"))?
        .to_string();
    // A command ends with a flexible array, which bindgen's own type would keep from being plain.
    let elements = [
        ("__u32", "u32"),
        ("__u64", "u64"),
        ("ib_uverbs_send_wr", "u64"),
    ];
    let bindings = elements.iter().fold(bindings, |text, (element, word)| {
        text.replace(
            &format!("__IncompleteArrayField<{element}>"),
            &format!("[{word}; 0]"),
        )
    });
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
