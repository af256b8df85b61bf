//! The uverbs commands that libibverbs and the provider send: decode, call the card, encode.

mod command;
mod invoke;
mod query;
mod queues;
#[cfg(test)]
mod tests;

use std::os::fd::OwnedFd;
use std::rc::Rc;

use ferroce_abi::sys::*;
use ferroce_abi::verbs::Sge;
use ferroce_engine::methods::{self, ATTR_DESCRIPTOR, ATTR_IN, ATTR_OUT, Identity};
use nix::errno::Errno;

use self::command::Command;
pub use self::command::Results;
use crate::addresses::Addresses;
use crate::card::events::{EventFile, EventKind};
use crate::card::{Card, Context, Cq, Kind, Pd, Region};
use crate::os::space::Space;
use crate::require;

/// Why a call was not carried out.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    Errno(Errno),
    NeedDescriptor(i32),
    NeedSpace,
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

type Result<T> = std::result::Result<T, Refusal>;

/// An open `uverbs0`.
#[derive(Default)]
pub struct VerbsFile {
    pub context: Option<Rc<Context>>,
    /// A call passes one descriptor at a time. This is the first of two, by the caller's guard.
    passed_before: Option<(u64, Rc<EventFile>)>,
}

/// Who makes a call, and with what.
pub struct Caller {
    pub pid: i32,
    pub guard: u64,
    /// Given in answer to [`Refusal::NeedSpace`].
    pub space: Option<Space>,
    pub descriptor: Option<OwnedFd>,
}

struct Call<'a> {
    card: &'a mut Card,
    file: &'a mut VerbsFile,
    caller: Caller,
    command: Command<'a>,
}

pub fn ioctl(
    card: &mut Card,
    file: &mut VerbsFile,
    caller: Caller,
    message: &[u8],
) -> Result<Results> {
    let mut call = Call {
        card,
        file,
        caller,
        command: Command::parse(message)?,
    };
    call.run().map(|()| call.command.results)
}

impl Call<'_> {
    fn context(&self) -> Result<Rc<Context>> {
        Ok(self.file.context.clone().ok_or(Errno::EINVAL)?)
    }

    fn space(&mut self) -> Result<Rc<Space>> {
        let (context, caller) = (self.context()?, (self.caller.pid, self.caller.guard));
        if let Some(known) = context.space(|space| (space.pid, space.guard) == caller) {
            return Ok(known);
        }
        let space = Rc::new(self.caller.space.take().ok_or(Refusal::NeedSpace)?);
        context.add_space(space.clone());
        Ok(space)
    }

    fn run(&mut self) -> Result<()> {
        let (card, command) = (&mut *self.card, &mut self.command);
        match (command.object, command.method) {
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) => self.invoke()?,
            (
                UVERBS_OBJECT_DEVICE,
                method @ (UVERBS_METHOD_GET_CONTEXT | UVERBS_METHOD_QUERY_CONTEXT),
            ) => {
                require(
                    self.file.context.is_none() == (method == UVERBS_METHOD_GET_CONTEXT),
                    Errno::EINVAL,
                )?;
                if self.file.context.is_none() {
                    self.file.context = Some(card.open_context()?);
                }
                command.output(
                    UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS,
                    &query::COMPLETION_VECTORS,
                );
                command.output(
                    UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT,
                    &u64::from(IB_UVERBS_CORE_SUPPORT_OPTIONAL_MR_ACCESS),
                );
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT) => {
                require(
                    command.number(UVERBS_ATTR_QUERY_PORT_PORT_NUM)? == 1,
                    Errno::EINVAL,
                )?;
                command.output(UVERBS_ATTR_QUERY_PORT_RESP, &query::port());
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY) => {
                let index = command.number(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?;
                let known = command.number(UVERBS_ATTR_QUERY_GID_ENTRY_PORT)? == 1
                    && index < Addresses::TABLE_LENGTH;
                require(
                    known && command.number(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)? == 0,
                    Errno::EINVAL,
                )?;
                let entry = query::gid(&mut card.addresses, index).ok_or(Errno::ENODATA)?;
                command.output(UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry);
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE) => {
                let size = command.number(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)? as usize;
                let flags = command
                    .number(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)
                    .unwrap_or(0);
                let entries: Vec<_> = (0..Addresses::TABLE_LENGTH)
                    .map_while(|index| query::gid(&mut card.addresses, index))
                    .collect();
                let fits = size_of_val(&entries[..])
                    <= command.room(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
                require(
                    fits && flags == 0 && size == size_of::<ib_uverbs_gid_entry>(),
                    Errno::EINVAL,
                )?;
                command.output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, &entries[..]);
                command.output(
                    UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES,
                    &(entries.len() as u64),
                );
            }
            (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE) => self.create_cq()?,
            (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE) => self.create_qp()?,
            (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE) => self.create_srq()?,
            _ => self.run_in_context()?,
        }
        Ok(())
    }

    fn run_in_context(&mut self) -> Result<()> {
        let context = self.context()?;
        let (card, command) = (&mut *self.card, &mut self.command);
        let destroyed = match (command.object, command.method) {
            (UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY) => Some(Kind::Pd),
            (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY) => Some(Kind::Region),
            (UVERBS_OBJECT_MW, UVERBS_METHOD_MW_DESTROY) => Some(Kind::Window),
            (UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY) => Some(Kind::Ah),
            (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY) => Some(Kind::Cq),
            (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY) => Some(Kind::Qp),
            (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY) => Some(Kind::Srq),
            _ => None,
        };
        if let Some(kind) = destroyed {
            // All the destroy methods number their two attributes alike.
            let events = card.destroy(
                &context,
                kind,
                command.handle(UVERBS_ATTR_DESTROY_CQ_HANDLE)?,
            )?;
            command.output(UVERBS_ATTR_DESTROY_CQ_RESP, &events);
            return Ok(());
        }
        match (command.object, command.method) {
            (UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC) => {
                let (file, reader) = card.event_files.create(context.id, EventKind::Async)?;
                context.first_async_file.borrow_mut().get_or_insert(file);
                command.output_descriptor(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, reader);
            }
            (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INFO_HANDLES) => {
                require(
                    command.number(UVERBS_ATTR_INFO_OBJECT_ID)? == UVERBS_OBJECT_PD,
                    Errno::EINVAL,
                )?;
                let mut handles = context.handles(Kind::Pd);
                handles.truncate(command.room(UVERBS_ATTR_INFO_HANDLES_LIST) / size_of::<u32>());
                command.output(UVERBS_ATTR_INFO_TOTAL_HANDLES, &(handles.len() as u32));
                command.output(UVERBS_ATTR_INFO_HANDLES_LIST, &handles[..]);
            }
            (UVERBS_OBJECT_MR, UVERBS_METHOD_QUERY_MR) => {
                let region = card
                    .objects
                    .get::<Region>(&context, command.handle(UVERBS_ATTR_QUERY_MR_HANDLE)?)?;
                command.output(UVERBS_ATTR_QUERY_MR_RESP_LKEY, &region.key);
                command.output(UVERBS_ATTR_QUERY_MR_RESP_RKEY, &region.key);
                command.output(UVERBS_ATTR_QUERY_MR_RESP_LENGTH, &region.length);
            }
            (UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR) => {
                let pd = card
                    .objects
                    .get::<Pd>(&context, command.handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE)?)?;
                let advice = command.number(UVERBS_ATTR_ADVISE_MR_ADVICE)?;
                require(
                    advice <= IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
                    Errno::EOPNOTSUPP,
                )?;
                require(
                    command.number(UVERBS_ATTR_ADVISE_MR_FLAGS)? <= IB_UVERBS_ADVISE_MR_FLAG_FLUSH,
                    Errno::EINVAL,
                )?;
                let (ranges, _) = command
                    .bytes(UVERBS_ATTR_ADVISE_MR_SGE_LIST)?
                    .as_chunks::<{ size_of::<Sge>() }>();
                let ranges: Vec<Sge> = ranges
                    .iter()
                    .map(|&sge| zerocopy::transmute!(sge))
                    .collect();
                card.advise(
                    &context,
                    &pd,
                    advice == IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE,
                    &ranges,
                )?;
            }
            (UVERBS_OBJECT_DEVICE, methods::OPEN_ARENA) => {
                let (file, segments) = card.open_arena(&context, command.input(ATTR_IN)?)?;
                command.output(ATTR_OUT, &segments);
                command.output_descriptor(ATTR_DESCRIPTOR, file);
            }
            (UVERBS_OBJECT_DEVICE, methods::PLACE_MESSAGES) => {
                let cq = card.objects.get::<Cq>(&context, command.input(ATTR_IN)?)?;
                cq.place_all_messages(None);
            }
            (UVERBS_OBJECT_DEVICE, methods::IDENTIFY) => {
                let space = self.space()?;
                let identity = Identity {
                    arena: context.serial,
                    context: context.id,
                    space: space.id,
                };
                self.command.output(ATTR_OUT, &identity);
            }
            (UVERBS_OBJECT_DEVICE, methods::ROUTE) => {
                let [qp_num, remote_qp]: [u32; 2] = command.input(ATTR_IN)?;
                let space = self.space()?;
                let route = self.card.route(&context, &space, qp_num, remote_qp)?;
                self.command.output(ATTR_OUT, &route);
            }
            _ => return Err(Errno::EPROTONOSUPPORT.into()),
        }
        Ok(())
    }
}
