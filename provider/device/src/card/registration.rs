//! Registers, changes and deregisters memory regions.

use std::cell::Cell;
use std::rc::Rc;

use ferroce_abi::sys::*;
use ferroce_engine::key::MANY_CQS;
use nix::errno::Errno;
use nix::sys::uio::RemoteIoVec;

use super::{Card, Context, Cq, Kind, Pd, Region};
use crate::os::file_mapping::FileMapping;
use crate::os::space::Space;
use crate::{Result, require};

/// A smaller region gains nothing from the device's mapping it.
const WORTH_MAPPING: u64 = 32 << 10;
/// The most pages that one piece of advice brings in. Every client waits meanwhile.
const PREFETCHED: usize = 4096;

fn check_access(access: u32) -> Result<()> {
    let writes_remotely = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
    require(
        !writes_remotely || access & IBV_ACCESS_LOCAL_WRITE != 0,
        Errno::EINVAL,
    )
}

impl Card {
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

        let (handle, region) = self.add_keyed(context, |last| Region {
            context: context.clone(),
            pd: pd.into(),
            access: access.into(),
            key: last & !0xff | ((last & 0xff) % 0xff + 1),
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
        })?;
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
