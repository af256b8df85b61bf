//! Protection domains, address handles, and memory regions with their keys.

use std::cell::{Cell, RefCell};
use std::net::Ipv6Addr;
use std::rc::Rc;

use ferroce_abi::sys::*;
use ferroce_engine::key::{Key, MANY_CQS, MAPPED, PRIVATE, SHARED};
use nix::errno::Errno;
use nix::sys::uio::RemoteIoVec;

use super::{Card, Context, Cq, Kind, Window, limits};
use crate::os::file_mapping::FileMapping;
use crate::os::space::Space;
use crate::{Result, require};

/// A smaller region gains nothing from the device's mapping it.
const WORTH_MAPPING: u64 = 32 << 10;
/// The most pages that one piece of advice brings in. Every client waits meanwhile.
const PREFETCHED: usize = 4096;

pub struct Pd {
    pub(super) handle: u32,
}

pub struct Ah {
    _pd: Rc<Pd>,
}

#[derive(Clone)]
pub enum Keyed {
    Region(Rc<Region>),
    Window(Rc<Window>),
}

pub struct Region {
    pub(super) context: Rc<Context>,
    pub(super) pd: RefCell<Rc<Pd>>,
    pub(super) access: Cell<u32>,
    pub key: u32,
    pub(super) address: u64,
    pub length: u64,
    pub(super) iova: u64,
    space: Rc<Space>,
    shared: bool,
    private: bool,
    pub(super) mapping: RefCell<Option<FileMapping>>,
    pub(super) bound_windows: Cell<u32>,
}

impl Region {
    /// Where its memory is. Shared memory outlives its registrar in a child that has the context.
    pub(super) fn space(&self) -> Rc<Space> {
        let orphaned = self.shared && self.space.is_gone();
        let heir = orphaned.then(|| self.context.space(|space| !space.is_gone()));
        heir.flatten().unwrap_or_else(|| self.space.clone())
    }

    /// Fills in the fields that a window on this region shares with it.
    pub(super) fn describe(&self, entry: &Key, more_flags: u32) {
        let flags = [
            (SHARED, self.shared),
            (PRIVATE, self.private),
            (MAPPED, self.mapping.borrow().is_some()),
        ];
        let flags = flags.into_iter().filter(|&(_, holds)| holds);
        entry
            .flags
            .set(flags.fold(more_flags, |all, (flag, _)| all | flag));
        entry.space.set(self.space.id);
        entry.region.set(self.key);
        entry.pd.set(self.pd.borrow().handle);
    }

    fn publish(&self) {
        if let Some(entry) = self.context.arena().key_entry(self.key) {
            self.describe(entry, 0);
            entry.access.set(self.access.get());
            entry.qp_num.set(0);
            entry.iova.set(self.iova);
            entry.address.set(self.address);
            entry.length.set(self.length);
            entry.key.set(self.key);
        }
    }
}

impl Context {
    pub(super) fn keyed(&self, key: u32) -> Option<Keyed> {
        self.keyed.borrow().get(&(key >> 8)).cloned()
    }

    pub(super) fn region(&self, key: u32) -> Option<Rc<Region>> {
        match self.keyed(key)? {
            Keyed::Region(region) if region.key == key => Some(region),
            _ => None,
        }
    }

    pub(super) fn free_key(&self, key: u32) {
        self.keyed.borrow_mut().remove(&(key >> 8));
        self.free_keys.borrow_mut().push_back(key);
    }
}

fn check_access(access: u32) -> Result<()> {
    let writes_remotely = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
    require(
        !writes_remotely || access & IBV_ACCESS_LOCAL_WRITE != 0,
        Errno::EINVAL,
    )
}

pub fn is_multicast(gid: [u8; 16]) -> bool {
    Ipv6Addr::from(gid).to_canonical().is_multicast()
}

impl Card {
    pub fn alloc_pd(&mut self, context: &Context) -> Result<u32> {
        Ok(self.objects.add(context, |handle| Ok(Pd { handle }))?.0)
    }

    /// Checks an address as the kernel would, which cannot resolve one that nobody has.
    pub(super) fn check_path(
        &mut self,
        is_global: u8,
        port: u8,
        sgid_index: u8,
        dgid: [u8; 16],
    ) -> Result<()> {
        require(is_global != 0 && port == 1, Errno::EINVAL)?;
        let (source, _) = self
            .addresses
            .gid(sgid_index.into())
            .ok_or(Errno::ENODATA)?;
        let destination = Ipv6Addr::from(dgid);
        let alike = source.to_canonical().is_ipv4() == destination.to_canonical().is_ipv4();
        require(
            !destination.is_unspecified() && (alike || is_multicast(dgid)),
            Errno::EINVAL,
        )?;
        require(
            is_multicast(dgid) || self.addresses.is_local(destination),
            Errno::ETIMEDOUT,
        )?;
        self.vitals.set_gid(sgid_index, source.octets());
        Ok(())
    }

    pub fn create_ah(
        &mut self,
        context: &Context,
        pd: Rc<Pd>,
        attr: &ib_uverbs_ah_attr,
    ) -> Result<u32> {
        self.check_path(
            attr.is_global,
            attr.port_num,
            attr.grh.sgid_index,
            attr.grh.dgid,
        )?;
        Ok(self.objects.add(context, |_| Ok(Ah { _pd: pd }))?.0)
    }

    /// Returns the key that last had a free index.
    pub(super) fn take_key(&mut self, context: &Context) -> Result<u32> {
        let mut free = context.free_keys.borrow_mut();
        if free.is_empty() {
            let block = self.key_blocks.take()?;
            context.key_blocks.borrow_mut().push(block);
            let first = block * limits::KEYS_IN_A_BLOCK;
            free.extend((first..first + limits::KEYS_IN_A_BLOCK).map(|index| index << 8));
        }
        free.pop_front().ok_or(Errno::ENOMEM)
    }

    /// Once this returns, no byte moves under the key.
    pub(super) fn withdraw_key(&mut self, context: &Context, key: u32) {
        if let Some(entry) = context
            .arena()
            .key_entry(key)
            .filter(|_| !context.is_closing())
        {
            entry.key.set(0);
            self.revoke_turns(context);
        }
    }

    pub fn register(
        &mut self,
        context: &Rc<Context>,
        space: Rc<Space>,
        request: &ib_uverbs_reg_mr,
    ) -> Result<(u32, Rc<Region>)> {
        let (address, length, access) = (request.start, request.length, request.access_flags);
        let pd = self
            .objects
            .get::<Pd>(context, request.pd_handle)
            .map_err(|_| Errno::EINVAL)?;
        check_access(access)?;
        let end = address.checked_add(length).ok_or(Errno::EINVAL)?;
        require(space.is_reachable(), Errno::EACCES)?;

        let on_demand = access & IBV_ACCESS_ON_DEMAND != 0;
        let mappings = (!on_demand && length != 0)
            .then(|| space.mappings(address..end))
            .flatten();
        if let Some(mappings) = &mappings {
            let writes = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND) != 0;
            let whole = mappings.last().is_some_and(|last| last.range.end >= end);
            let allowed = mappings
                .iter()
                .all(|it| it.readable && (it.writable || !writes));
            require(whole && allowed, Errno::EFAULT)?;
        }
        let shared = mappings
            .as_ref()
            .is_some_and(|all| all.iter().all(|it| it.shared));
        let mapping = match mappings.as_deref() {
            Some([only]) if shared && length >= WORTH_MAPPING => {
                FileMapping::reopen(space.pid, only, address, length)
            }
            _ => None,
        };

        let last = self.take_key(context)?;
        let key = last & !0xff | ((last & 0xff) % 0xff + 1);
        let region = Region {
            context: context.clone(),
            pd: pd.into(),
            access: access.into(),
            key,
            address,
            length,
            iova: if access & IBV_ACCESS_ZERO_BASED == 0 {
                request.hca_va
            } else {
                0
            },
            space,
            shared,
            private: mappings.is_some_and(|all| !all.iter().any(|it| it.shared)),
            mapping: mapping.into(),
            bound_windows: Cell::new(0),
        };
        let (handle, region) =
            (self.objects.add(context, |_| Ok(region))).inspect_err(|_| context.free_key(last))?;
        context
            .keyed
            .borrow_mut()
            .insert(key >> 8, Keyed::Region(region.clone()));
        self.note_atomic_rights(&region);
        region.publish();
        Ok((handle, region))
    }

    /// Changes the PD or the rights, and keeps the key.
    pub fn reregister(&mut self, region: &Region, request: &ib_uverbs_rereg_mr) -> Result<()> {
        let (context, flags) = (&region.context, request.flags);
        require(
            flags & !(IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS) == 0,
            Errno::EOPNOTSUPP,
        )?;
        require(region.bound_windows.get() == 0, Errno::EBUSY)?;
        let access = if flags & IBV_REREG_MR_CHANGE_ACCESS == 0 {
            region.access.get()
        } else {
            request.access_flags
        };
        check_access(access)?;
        require(
            (access ^ region.access.get()) & IBV_ACCESS_ZERO_BASED == 0,
            Errno::EOPNOTSUPP,
        )?;
        if flags & IBV_REREG_MR_CHANGE_PD != 0 {
            region
                .pd
                .replace(self.objects.get(context, request.pd_handle)?);
        }
        region.access.set(access);
        self.withdraw_region(region);
        self.note_atomic_rights(region);
        region.publish();
        Ok(())
    }

    /// Once this returns, no byte moves under the region's key, and none waits in a CQE: on a card
    /// a message that has arrived is in its buffer, polled or not.
    fn withdraw_region(&mut self, region: &Region) {
        let context = &region.context;
        self.withdraw_key(context, region.key);
        let Some(entry) = (context.arena().key_entry(region.key)).filter(|_| !context.is_closing())
        else {
            return;
        };
        let handles = match entry.message_cq.get() {
            MANY_CQS => context.handles(Kind::Cq),
            mark => Vec::from_iter(mark.checked_sub(1)),
        };
        for cq in handles
            .into_iter()
            .flat_map(|handle| self.objects.get::<Cq>(context, handle))
        {
            cq.place_all_messages(Some(region.key));
        }
        entry.message_cq.set(0);
        entry.length.set(0);
    }

    pub(super) fn deregister(&mut self, region: &Region) -> Result<()> {
        require(region.bound_windows.get() == 0, Errno::EBUSY)?;
        self.withdraw_region(region);
        region.context.free_key(region.key);
        Ok(())
    }

    /// Checks the ranges, and brings in the first pages of each by reading them.
    pub fn advise(
        &self,
        context: &Context,
        pd: &Pd,
        writing: bool,
        ranges: &[ferroce_abi::verbs::Sge],
    ) -> Result<()> {
        ranges.iter().try_for_each(|range| {
            let region = context.region(range.lkey).ok_or(Errno::ENOENT)?;
            require(
                region.access.get() & IBV_ACCESS_ON_DEMAND != 0,
                Errno::EINVAL,
            )?;
            require(
                !writing || region.access.get() & IBV_ACCESS_LOCAL_WRITE != 0,
                Errno::EPERM,
            )?;
            let span =
                context
                    .arena()
                    .translate(range.lkey, pd.handle, 0, range.addr, range.length);
            let start = span.ok_or(Errno::EFAULT)?.address as usize;
            let pages = (start..start.saturating_add(range.length as usize))
                .step_by(4096)
                .take(PREFETCHED / ranges.len() + 1);
            let bytes = Vec::from_iter(pages.map(|base| RemoteIoVec { base, len: 1 }));
            for part in bytes.chunks(512) {
                region.space().read(part, &mut vec![0; part.len()]);
            }
            Ok(())
        })
    }
}
