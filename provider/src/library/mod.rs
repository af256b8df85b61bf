//! The running libibverbs: the few private functions that we take from it, and its layout.
#![allow(unsafe_code)]

mod ops;
mod probe;

use std::ffi::{CStr, c_int, c_void};
use std::fmt;
use std::sync::OnceLock;

pub use ops::Ops;
pub use probe::Layout;

use crate::abi::libibverbs::{Device, DeviceOps, PRIVATE_ABIS};
use crate::abi::sys::{ibv_ah_attr, ibv_context, ibv_gid};
use crate::error::{Errno, Result};

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// A `dlopen` handle that is never closed: libibverbs keeps pointers into us, and we into it.
#[derive(Clone, Copy)]
struct Handle(usize);

impl Handle {
    /// # Safety
    ///
    /// `T` is a pointer type that fits the symbol.
    unsafe fn symbol<T>(self, name: &CStr) -> Result<T> {
        const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle is open and the name is a C string.
        let address = unsafe { libc::dlsym(self.0 as *mut c_void, name.as_ptr()) };
        require!(
            !address.is_null(),
            ENOSYS,
            "libibverbs has no {}",
            name.to_string_lossy()
        );
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&address) })
    }
}

/// These have kept their signatures since rdma-core 28.
struct Calls {
    init_and_alloc_context:
        unsafe extern "C" fn(*mut Device, c_int, usize, usize, u32) -> *mut c_void,
    set_ops: unsafe extern "C" fn(*mut c_void, *const ops::Table),
    uninit_context: unsafe extern "C" fn(*mut c_void),
}

pub struct Library {
    handle: Handle,
    calls: Calls,
    register_driver: unsafe extern "C" fn(*const DeviceOps),
    allow_disassociate_destroy: bool,
    private_abi: u32,
    pub layout: Layout,
}

/// An `ibv_context`, which libibverbs allocates.
#[derive(Clone, Copy)]
pub struct OpenContext(usize);

impl OpenContext {
    /// # Safety
    ///
    /// `context` stays open for as long as the result is used.
    pub unsafe fn new(context: *mut ibv_context) -> Self {
        Self(context.expose_provenance())
    }

    pub fn pointer(self) -> *mut ibv_context {
        std::ptr::with_exposed_provenance_mut(self.0)
    }

    /// Where its asynchronous events are read.
    pub fn async_fd(self) -> c_int {
        // SAFETY: it is open, and libibverbs sets the field only as it opens it.
        unsafe { (*self.pointer()).async_fd }
    }
}

/// What the host's tables say about an address handle's two ends.
pub struct ResolvedPath {
    pub source_gid: [u8; 16],
    pub destination_mac: [u8; 6],
}

impl Library {
    /// Finds the library that loaded us, and confirms its layout.
    pub fn find() -> Result<&'static Self> {
        // By name, since programs such as UCX and Python load it outside the global scope.
        // SAFETY: with RTLD_NOLOAD this only looks up a library that is loaded already.
        let handle = unsafe {
            libc::dlopen(
                c"libibverbs.so.1".as_ptr(),
                libc::RTLD_LAZY | libc::RTLD_NOLOAD,
            )
        };
        require!(!handle.is_null(), ENOENT, "libibverbs.so.1 is not loaded");
        let handle = Handle(handle as usize);

        let registration = PRIVATE_ABIS.into_iter().find_map(|(abi, name)| {
            // SAFETY: the signature is the same in every private ABI that we know.
            Some((abi, unsafe { handle.symbol(name) }.ok()?))
        });
        let (private_abi, register_driver) = registration.ok_or_else(|| {
            error!(
                ENOSYS,
                "the private ABI of libibverbs is none of {:?}; upgrade ferroce",
                PRIVATE_ABIS.map(|(abi, _)| abi)
            )
        })?;
        // SAFETY: the types are those of the private ABI just found. The flag is set before any
        // provider is loaded, and never again.
        let (calls, allow_disassociate_destroy) = unsafe {
            let calls = Calls {
                init_and_alloc_context: handle.symbol(c"_verbs_init_and_alloc_context")?,
                set_ops: handle.symbol(c"verbs_set_ops")?,
                uninit_context: handle.symbol(c"verbs_uninit_context")?,
            };
            (
                calls,
                *handle.symbol::<*const bool>(c"verbs_allow_disassociate_destroy")?,
            )
        };
        let layout = probe::layout(handle, &calls)?;
        Ok(LIBRARY.get_or_init(|| Self {
            handle,
            calls,
            register_driver,
            allow_disassociate_destroy,
            private_abi,
            layout,
        }))
    }

    /// Some once a driver is registered, and so in every call from libibverbs.
    pub fn get() -> Option<&'static Self> {
        LIBRARY.get()
    }

    pub fn register(&self, ops: &'static DeviceOps) {
        // SAFETY: the table lives for ever, as the library expects.
        unsafe { (self.register_driver)(ops) };
    }

    pub fn allows_destroy_after_removal(&self) -> bool {
        self.allow_disassociate_destroy
    }

    /// rdma-core 49 added `active_speed_ex`, but nothing tells 48 from 49. Left at zero, it tells
    /// programs to use `active_speed`.
    pub fn has_active_speed_ex(&self) -> bool {
        self.private_abi > 34
    }

    /// Makes a context that has `ops`, and `extra` zeroed bytes after its `ibv_context`. It owns
    /// `fd` from here on, and closes it on failure.
    ///
    /// # Safety
    ///
    /// `device` came from libibverbs, and each of `ops` has the signature that its name calls for.
    pub unsafe fn new_context(
        &self,
        device: *mut Device,
        fd: c_int,
        driver_id: u32,
        extra: usize,
        ops: &Ops<*const ()>,
    ) -> Result<*mut ibv_context> {
        let size = self.layout.context_offset + size_of::<ibv_context>() + extra;
        // SAFETY: the block is large enough for the layout that was confirmed.
        unsafe {
            let block = (self.calls.init_and_alloc_context)(device, fd, size, 0, driver_id);
            require!(
                !block.is_null(),
                ENOMEM,
                "libibverbs could not allocate a context"
            );
            (self.calls.set_ops)(block, &ops.table(&self.layout.ops));
            Ok(block.byte_add(self.layout.context_offset).cast())
        }
    }

    /// The `verbs_context` that holds `context`.
    pub fn enclosing(&self, context: *mut ibv_context) -> *mut c_void {
        context.wrapping_byte_sub(self.layout.context_offset).cast()
    }

    /// Closes the context's descriptors and frees it.
    ///
    /// # Safety
    ///
    /// `context` came from `new_context`, and is not used again.
    pub unsafe fn free_context(&self, context: *mut ibv_context) {
        let block = self.enclosing(context);
        // SAFETY: the library allocated the block with `calloc`, and leaves freeing it to us.
        unsafe {
            (self.calls.uninit_context)(block);
            libc::free(block);
        }
    }

    /// Opens the device once more, to learn what the kernel tells only at an open.
    ///
    /// # Safety
    ///
    /// `device` came from libibverbs.
    pub unsafe fn count_completion_vectors(&self, device: *mut Device) -> Result<c_int> {
        // SAFETY: public functions, called as documented.
        unsafe {
            let open: unsafe extern "C" fn(*mut Device) -> *mut ibv_context =
                self.handle.symbol(c"ibv_open_device")?;
            let close: unsafe extern "C" fn(*mut ibv_context) -> c_int =
                self.handle.symbol(c"ibv_close_device")?;
            let context = open(device);
            let vectors = context.as_ref().ok_or_else(Errno::last)?.num_comp_vectors;
            close(context);
            Ok(vectors)
        }
    }

    /// The GID that an address names as its source.
    pub fn source_gid(&self, context: OpenContext, attr: &ibv_ah_attr) -> Result<[u8; 16]> {
        type QueryGid = unsafe extern "C" fn(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        let (index, mut gid) = (attr.grh.sgid_index, ibv_gid::default());
        // SAFETY: a public function, called as documented with a buffer of its type.
        let found = unsafe {
            let query_gid: QueryGid = self.handle.symbol(c"ibv_query_gid")?;
            query_gid(context.pointer(), attr.port_num, index.into(), &mut gid) == 0
        };
        require!(found, EHOSTUNREACH, "the port has no GID {index}");
        Ok(gid_bytes(&gid))
    }

    /// Looks up an address handle's source GID and its next hop.
    pub fn resolve(&self, context: OpenContext, attr: &ibv_ah_attr) -> Result<ResolvedPath> {
        type ResolveMac = unsafe extern "C" fn(
            *mut ibv_context,
            *mut ibv_ah_attr,
            *mut [u8; 6],
            *mut u16,
        ) -> c_int;
        let source_gid = self.source_gid(context, attr)?;
        let (mut attr, mut destination_mac) = (*attr, [0; 6]);
        // SAFETY: a public function, called as documented with buffers of its types.
        let found = unsafe {
            let resolve_mac: ResolveMac = self.handle.symbol(c"ibv_resolve_eth_l2_from_gid")?;
            let no_vlan = std::ptr::null_mut();
            resolve_mac(context.pointer(), &mut attr, &mut destination_mac, no_vlan) == 0
        };
        require!(
            found,
            EHOSTUNREACH,
            "no route or neighbour entry leads to the destination GID"
        );
        Ok(ResolvedPath {
            source_gid,
            destination_mac,
        })
    }

    fn path(&self) -> Option<std::path::PathBuf> {
        // SAFETY: `Dl_info` is four pointers, and `dladdr` fills it with the loader's own strings.
        let name = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(self.register_driver as *const c_void, &mut info) != 0)
                .then(|| CStr::from_ptr(info.dli_fname))?
        };
        std::fs::canonicalize(&*name.to_string_lossy()).ok()
    }
}

pub fn gid_bytes(gid: &ibv_gid) -> [u8; 16] {
    // SAFETY: both members of the union are sixteen plain bytes.
    unsafe { gid.raw }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = self.path().unwrap_or_default();
        write!(
            f,
            "{}, private ABI {}, {}",
            path.display(),
            self.private_abi,
            self.layout
        )
    }
}
