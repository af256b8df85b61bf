//! What a context publishes as a whole, and its private means of keeping senders out.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};

use super::arena::{Arena, Lease, errno};
use super::os::{self, RandomPage};
use super::registry::{Opener, Registry};
use super::shared::front::Front;
use super::shared::keys::Keys;
use super::shared::record::Record;
use super::shared::seal::Secret;
use crate::error::Result;
use crate::kernel::Kernel;
use crate::ring::locked;

pub struct Home {
    pub kernel: Kernel,
    pub arena: Arc<Arena>,
    pub registry: Registry,
    pub front: Front,
    pub keys: Keys,
    pub secret: Secret,
    /// The device, and the namespace in which thread ids have their meaning.
    pub identity: [u64; 2],
    /// Zero until the first QP. The copy in `front` is for peers.
    pub helper_thread: AtomicU32,
    guard: Mutex<Option<RandomPage>>,
    _lease: Lease,
}

impl Home {
    pub fn new(kernel: Kernel) -> Result<Arc<Self>> {
        // Older kernels let a request invalidate any region, and lose the errors of their responder.
        require!(
            crate::kernel::release() >= (6, 1),
            ENOSYS,
            "Linux is older than 6.1"
        );
        let namespace = pid_namespace()?;
        let identity = [
            nix::sys::stat::fstat(os::device_file(&kernel))?.st_rdev,
            namespace,
        ];
        let (arena, secret) = (Arena::new()?, Secret([os::random()?, os::random()?]));
        let (slots, _lease) = arena.lease(Front::PLACE.count, Front::PLACE.stride)?;
        let (front, guard) = (Front(slots), RandomPage::holding(secret.0)?);
        front.set_identity(secret, identity);
        front.set_guard(secret, Some(&guard));
        let (registry, keys, guard) = (
            Registry::new(kernel),
            front.keys(secret),
            Mutex::new(Some(guard)),
        );
        registry.list_opener(Opener {
            process: std::process::id(),
            descriptor: arena.descriptor,
            namespace,
        })?;
        Ok(Arc::new(Self {
            kernel,
            arena,
            registry,
            front,
            keys,
            secret,
            identity,
            helper_thread: 0.into(),
            guard,
            _lease,
        }))
    }

    /// False in the child of a fork.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.arena.process.is_this()
    }

    /// Returns once no check that the record's sender made earlier can lead to a copy.
    pub fn await_turn(&self, record: &Record) {
        record.gate().await_turn(|| self.move_guard());
    }

    /// Gives back all that it can at once, since objects that were not destroyed keep the rest.
    pub fn close(&self) {
        self.arena.close();
        let guard = locked(&self.guard).take();
        if self.is_ours() {
            self.registry.unlist_opener();
        } else {
            // A child does not inherit the page, and may have something else at its address.
            std::mem::forget(guard);
        }
    }

    fn move_guard(&self) {
        if self.is_ours() {
            let mut guard = locked(&self.guard);
            self.front.set_guard(self.secret, None);
            // The old page goes even if there is no new one. Senders then use the kernel.
            *guard = RandomPage::holding(self.secret.0).ok();
            self.front.set_guard(self.secret, guard.as_ref());
        }
    }
}

pub fn pid_namespace() -> Result<u64> {
    let namespace = std::fs::metadata("/proc/self/ns/pid")
        .map_err(|error| errno(error).explain(|_| Some("/proc is not mounted".into())))?;
    Ok(namespace.ino())
}
