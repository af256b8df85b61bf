//! Objects that are leaked, shared against their promise, or larger than cards allow.

use super::finding::{Finding, Kind};
use crate::observe::job::{Job, Live, Moment};
use ferroce_events::{Event, Id, Object, Sizes};
use rustc_hash::FxHashMap;

const MOST_NAMED: usize = 8;

/// What NVIDIA's ConnectX cards grant, but for inline data: Intel's and Broadcom's take some 100
/// bytes, and programs for ConnectX ask for up to this.
const COMMON: Sizes = Sizes {
    wr: 32_768,
    srq_wr: 32_767,
    sge: 30,
    inline_data: 256,
    rd_atomic: 16,
};

#[derive(Default)]
pub struct Objects {
    /// The device's own, by process and context.
    limits: FxHashMap<(usize, Id), Sizes>,
}

impl Objects {
    pub fn event(&mut self, job: &Job, at: Moment, event: &Event) -> Option<Finding> {
        let process = job.processes.get(at.process)?;
        match *event {
            Event::Opened { context, limits } => {
                self.limits.insert((at.process, context), limits);
                None
            }
            Event::Closing { context } => {
                self.limits.remove(&(at.process, context));
                let alive = process.objects.values().filter(|it| it.context == context);
                leak(at, "the device is closed", "closed", alive)
            }
            Event::Destroyed {
                id,
                errno: libc::EBUSY,
                ..
            } => {
                let pd = job
                    .live(at.process, id)
                    .filter(|it| matches!(it.object, Object::Pd { .. }))?;
                let alive = process.objects.values().filter(|it| it.pd == id);
                leak(
                    at,
                    &format!("{} is deallocated", pd.object),
                    "deallocated",
                    alive,
                )
            }
            Event::Created {
                context, object, ..
            } => match object {
                Object::Qp(ferroce_events::Qp { asked, .. }) | Object::Srq { asked, .. } => {
                    self.size(at, context, object, asked)
                }
                _ => None,
            },
            Event::Modified { qp, ref attributes } => {
                let (qp, rd_atomic) = (
                    job.live(at.process, qp)?,
                    attributes
                        .max_rd_atomic
                        .max(attributes.max_dest_rd_atomic)?,
                );
                self.size(
                    at,
                    qp.context,
                    qp.object,
                    Sizes {
                        rd_atomic,
                        ..Default::default()
                    },
                )
            }
            Event::Overlapped { id, other } => {
                let what = format!(
                    "thread {} uses {} while thread {} is inside a call on the same thread domain or single-threaded CQ",
                    at.stamp.thread,
                    process.name_of(id),
                    other.thread,
                );
                let finding = Kind::ThreadDomain.found(what, "this thread", at);
                let finding = finding.and("the other thread", Moment { stamp: other, ..at });
                Some(finding.and("created", job.live(at.process, id)?.made))
            }
            _ => None,
        }
    }

    fn size(&self, at: Moment, context: Id, object: Object, asked: Sizes) -> Option<Finding> {
        let device = self.limits.get(&(at.process, context))?;
        let fields = |it: &Sizes| [it.wr, it.srq_wr, it.sge, it.inline_data, it.rd_atomic];
        let names = [
            "requests in a queue",
            "requests",
            "SGEs",
            "bytes of inline data",
            "reads and atomics at once",
        ];
        let [asked, common, device] = [&asked, &COMMON, device].map(fields);
        // A program that asks for just the device's limit will ask a card for the card's.
        let over =
            (0..names.len()).find(|&it| asked[it] > common[it] && asked[it] != device[it])?;
        let what = format!(
            "{object} asks for {} {}, and common cards allow at most {}",
            asked[over], names[over], common[over]
        );
        Some(Kind::Size.found(what, "asked", at))
    }
}

fn leak<'a>(
    at: Moment,
    when: &str,
    label: &str,
    alive: impl Iterator<Item = &'a Live>,
) -> Option<Finding> {
    let mut alive: Vec<_> = alive.collect();
    alive.sort_by_key(|it| it.made.time());
    let what = match alive[..] {
        [] => return None,
        [only] => format!("{when} while {} is still alive", only.object),
        _ => format!("{when} while {} objects are still alive", alive.len()),
    };
    // One object for each place that made some.
    let mut sites = rustc_hash::FxHashSet::default();
    let named = alive
        .iter()
        .filter(|it| sites.insert(it.made.stamp.site))
        .take(MOST_NAMED);
    Some(
        named.fold(Kind::Leak.found(what, label, at), |finding, it| {
            finding.and(&format!("{} created", it.object), it.made)
        }),
    )
}
