//! The device's way of making a turn's copy: out of one process, and into the other.

use std::ops::Range;
use std::rc::Rc;

use ferroce_engine::arena::U64;
use ferroce_engine::execute::{End, Executor};
use ferroce_engine::key::Span;
use ferroce_engine::plan::{Direction, NO_REGION, Piece, Plan};
use nix::sys::uio::RemoteIoVec;

use super::{Context, Region};
use crate::os::file_mapping::FileMapping;
use crate::os::space::Space;

/// The most that the device copies for one QP before it turns to the others. It stays in the cache.
pub const BUDGET: u32 = 256 << 10;

/// Why a copy ended early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The memory is not mapped, or is protected.
    Memory(End),
    /// The process has ended.
    Gone(End),
    /// The way to the memory has changed, and another try may succeed.
    Moved,
}

pub struct Copier<'a> {
    pub requester: &'a Context,
    pub responder: &'a Context,
    pub own_space: &'a Rc<Space>,
    pub bounce: &'a mut [u8],
    /// The responder's bytes for which messages of this requester wait in CQEs.
    pub awaited: Vec<Range<u64>>,
    pub fault: Option<Fault>,
}

/// A piece, with its region if it has one.
struct Located(Piece, Option<Rc<Region>>);

impl Located {
    /// Where the piece starts in its region.
    fn offset(&self) -> Option<u64> {
        let Self(piece, region) = self;
        let (region, offset) = (
            region.as_ref()?,
            piece.address.checked_sub(region.as_ref()?.address)?,
        );
        (offset.checked_add(piece.length.into())? <= region.length).then_some(offset)
    }

    fn is_mapped(&self) -> bool {
        self.1
            .as_ref()
            .is_some_and(|region| region.mapping.borrow().is_some())
    }
}

/// Pieces that follow each other in one address space.
struct Run {
    space: Rc<Space>,
    pieces: Vec<RemoteIoVec>,
    length: usize,
    region: Option<Rc<Region>>,
}

impl Copier<'_> {
    /// Stops at a piece that the device's own records do not bear out: a client can write its keys.
    fn locate(&self, end: End, pieces: impl Iterator<Item = Piece>) -> Vec<Located> {
        let context = if end == End::Requester {
            self.requester
        } else {
            self.responder
        };
        let located = pieces.map(|piece| Located(piece, context.region(piece.region)));
        let in_wqe = |piece: &Piece| piece.region == NO_REGION && end == End::Requester;
        located
            .take_while(|it| it.offset().is_some() || in_wqe(&it.0))
            .collect()
    }

    fn runs(&self, pieces: &[Located]) -> Vec<Run> {
        let mut runs = Vec::<Run>::new();
        for located @ Located(piece, region) in pieces {
            let mapping = region.as_ref().map(|region| region.mapping.borrow());
            let (space, address) = match (region, mapping.as_deref(), located.offset()) {
                (_, Some(Some(mapping)), Some(offset)) => {
                    (self.own_space.clone(), mapping.address(offset))
                }
                (Some(region), ..) => (region.space(), piece.address),
                _ => (self.own_space.clone(), piece.address),
            };
            let (base, len) = (address as usize, piece.length as usize);
            match runs.last_mut().filter(|run| Rc::ptr_eq(&run.space, &space)) {
                Some(run) => {
                    match run
                        .pieces
                        .last_mut()
                        .filter(|last| last.base + last.len == base)
                    {
                        Some(last) => last.len += len,
                        None => run.pieces.push(RemoteIoVec { base, len }),
                    }
                    run.length += len;
                }
                None => runs.push(Run {
                    space,
                    pieces: vec![RemoteIoVec { base, len }],
                    length: len,
                    region: region.clone(),
                }),
            }
        }
        runs
    }

    /// Has `copy` take each run through its part of the first `length` bytes. Returns how many it took.
    fn each_run(
        &mut self,
        end: End,
        pieces: &[Located],
        length: usize,
        mut copy: impl FnMut(&Run, &mut [u8], usize) -> usize,
    ) -> usize {
        let mut done = 0;
        for run in self.runs(pieces) {
            let wanted = run.length.min(length - done);
            let copied = copy(&run, &mut self.bounce[done..done + wanted], done).min(wanted);
            done += copied;
            if copied < wanted {
                let has_heir = run.region.is_some_and(|region| !region.space().is_gone());
                self.fault = Some(match run.space.is_gone() {
                    true if has_heir => Fault::Moved,
                    true => Fault::Gone(end),
                    false => Fault::Memory(end),
                });
                return done;
            }
        }
        if done < length {
            self.fault = Some(Fault::Memory(end));
        }
        done
    }

    /// Reads the pieces into the bounce buffer.
    pub fn read(&mut self, end: End, pieces: impl Iterator<Item = Piece>, length: usize) -> usize {
        let pieces = self.locate(end, pieces);
        self.each_run(end, &pieces, length, |run, buffer, _| {
            run.space.read(&run.pieces, buffer)
        })
    }

    /// Writes the bounce buffer to the pieces. Whatever follows one of the `cuts` lands later.
    pub fn write(
        &mut self,
        end: End,
        pieces: impl Iterator<Item = Piece>,
        length: usize,
        cuts: &[usize],
    ) -> usize {
        let pieces = self.locate(end, pieces);
        self.each_run(end, &pieces, length, |run, buffer, start| {
            let (mut parts, mut rest, mut at) = (Vec::new(), &*buffer, start);
            for &cut in cuts
                .iter()
                .filter(|&&cut| cut > start && cut < start + buffer.len())
            {
                let (part, later) = rest.split_at(cut - at);
                parts.push(part);
                (rest, at) = (later, cut);
            }
            parts.push(rest);
            run.space.write(&run.pieces, &parts)
        })
    }

    /// One copy by the processor, between files that the device has mapped.
    fn copy_mapped(&mut self, from: &[Located], to: &[Located]) -> Option<u32> {
        let (mut targets, mut used, mut done) = (to.iter().peekable(), 0, 0);
        for source in from {
            let mut at = 0;
            while at < source.0.length {
                let target = *targets.peek()?;
                let length = (source.0.length - at).min(target.0.length - used);
                let regions = [source.1.as_ref()?, target.1.as_ref()?];
                let offsets = (
                    source.offset()? + u64::from(at),
                    target.offset()? + u64::from(used),
                );
                let [read, written] = regions.map(|region| region.mapping.borrow());
                if !FileMapping::copy(
                    (read.as_ref()?, offsets.0),
                    (written.as_ref()?, offsets.1),
                    length,
                ) {
                    drop((read, written));
                    regions
                        .iter()
                        .for_each(|region| drop(region.mapping.take()));
                    self.fault = Some(Fault::Moved);
                    return Some(done);
                }
                (at, used, done) = (at + length, used + length, done + length);
                if used == target.0.length {
                    (_, used) = (targets.next(), 0);
                }
            }
        }
        Some(done)
    }

    pub fn is_awaited(&self, span: &Span<'_>) -> bool {
        let end = span.address.saturating_add(span.length.into());
        self.awaited
            .iter()
            .any(|range| range.start < end && span.address < range.end)
    }
}

impl Executor for Copier<'_> {
    const SENDS_INLINE: bool = false;

    fn reaches(&mut self, end: End, span: &Span<'_>) -> bool {
        end == End::Requester || !self.is_awaited(span)
    }

    fn read_inline(&mut self, _: Piece, _: Option<Span<'_>>, _: &[U64], _: usize) -> bool {
        false
    }

    fn prepare(&mut self, _: &Plan<'_>) {}

    fn copy(&mut self, plan: &Plan<'_>) -> u32 {
        let (local, remote) = ((End::Requester, plan.local), (End::Responder, plan.remote));
        let ((from, sources), (to, targets)) = match plan.direction {
            Direction::ToResponder => (local, remote),
            Direction::FromResponder => (remote, local),
        };
        let located = [
            self.locate(from, sources.pieces()),
            self.locate(to, targets.pieces()),
        ];
        if located.iter().flatten().all(Located::is_mapped)
            && let Some(done) = self.copy_mapped(&located[0], &located[1])
            && (done == plan.length || self.fault.is_some())
        {
            return done;
        }
        let ends = sources.pieces().scan(0, |end, piece| {
            *end += piece.length as usize;
            Some(*end)
        });
        let read = self.read(from, sources.pieces(), plan.length as usize);
        self.write(to, targets.pieces(), read, &ends.collect::<Vec<_>>()) as u32
    }
}
