//! A Soft-RoCE and SoftiWARP provider for libibverbs. `docs/architecture.md` is the map.

#[cfg(not(target_pointer_width = "64"))]
compile_error!("ferroce supports 64-bit machines only");

#[macro_use]
mod log;

#[macro_use]
mod error;

use ferroce_abi as abi;

mod control;
mod direct;
mod driver;
mod entry;
mod explain;
mod flags;
mod kernel;
mod library;
#[cfg(panic = "abort")]
mod no_unwinding;
mod observe;
mod queues;
mod regions;
mod request;
mod ring;
mod rxe;
mod siw;
#[cfg(test)]
mod testing;
mod write;

/// Runs when libibverbs loads this file. Nothing is exported: the library learns of us here.
#[cfg(not(test))]
#[used]
#[allow(unsafe_code)]
// SAFETY: the loader calls each pointer in this section as a C function.
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = register_drivers;

#[cfg_attr(test, expect(dead_code, reason = "unit tests run without libibverbs"))]
extern "C" fn register_drivers() {
    log::configure();
    observe::configure();
    match library::Library::find() {
        Ok(library) => {
            // First, since its device has a name that rxe would claim.
            entry::register::<direct::Direct>(library);
            entry::register::<rxe::Rxe>(library);
            entry::register::<siw::Siw>(library);
            info!(
                "version {} registered with libibverbs: {library}",
                env!("CARGO_PKG_VERSION")
            );
        }
        Err(error) => info!("standing aside: {}", error.cause()),
    }
}
