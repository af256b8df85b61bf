//! A context's QPs, and the thread that acts for them when the program does not. It sleeps unless
//! a peer rings, or the kernel has requests of a connection that is on the direct path.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};

use super::arena::errno;
use super::cq::Cq;
use super::home::Home;
use super::os;
use super::qp::{Care, Qp};
use super::shared::front::{LOOK_AT_CQS, LOOK_AT_KEYS, LOOK_AT_QPS};
use crate::error::Result;
use crate::kernel::Region;
use crate::ring::locked;

/// Each takes up to seven mappings, of the 65,530 that a process may have by default.
const MOST_QPS: usize = 4096;
const STACK: usize = 256 << 10;
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_WATCHING_PAUSE: Duration = Duration::from_millis(32);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Helper {
    pub home: Arc<Home>,
    /// Lets one thread at a time change the keys. It is taken before `qps`.
    keys: Mutex<()>,
    qps: Mutex<BTreeMap<u32, Arc<Qp>>>,
    /// The receive CQ of each of those QPs, with their count.
    cqs: Mutex<Vec<(Arc<Cq>, usize)>>,
    thread: Mutex<Option<JoinHandle<()>>>,
    closing: AtomicBool,
}

impl Helper {
    pub fn new(home: Arc<Home>) -> Arc<Self> {
        let (keys, qps, cqs, thread, closing) = Default::default();
        Arc::new(Self {
            home,
            keys,
            qps,
            cqs,
            thread,
            closing,
        })
    }

    /// Starts the thread if need be, since a QP is published under its id.
    pub fn add(self: &Arc<Self>, make: impl FnOnce() -> Arc<Qp>) -> Result<Arc<Qp>> {
        require!(
            self.home.is_ours(),
            EPERM,
            "the device was opened before a fork"
        );
        require!(
            locked(&self.qps).len() < MOST_QPS,
            ENOSPC,
            "the context has {MOST_QPS} QPs on the direct path"
        );
        self.start()?;
        let qp = make();
        locked(&self.qps).insert(qp.facts.qp_num, qp.clone());
        let mut cqs = locked(&self.cqs);
        match cqs.iter_mut().find(|(cq, _)| Arc::ptr_eq(cq, &qp.recv_cq)) {
            Some((_, count)) => *count += 1,
            None => cqs.push((qp.recv_cq.clone(), 1)),
        }
        Ok(qp)
    }

    pub fn remove(&self, qp: &Arc<Qp>) {
        // First, so that a region that is deregistered meanwhile still waits for it.
        qp.retire();
        if locked(&self.qps).remove(&qp.facts.qp_num).is_some() {
            locked(&self.cqs).retain_mut(|(cq, count)| {
                *count -= usize::from(Arc::ptr_eq(cq, &qp.recv_cq));
                *count != 0
            });
        }
    }

    pub fn add_region(&self, key: u32, region: &Region) {
        let _one_thread = locked(&self.keys);
        self.home.keys.add(key, region);
    }

    pub fn remove_regions(&self, keys: impl IntoIterator<Item = u32>) {
        let _one_thread = locked(&self.keys);
        let settle = || locked(&self.qps).values().for_each(|qp| qp.settle_keys());
        keys.into_iter()
            .for_each(|key| self.home.keys.remove(key, settle));
    }

    fn start(self: &Arc<Self>) -> Result<()> {
        let mut thread = locked(&self.thread);
        if thread.is_some() {
            return Ok(());
        }
        let (helper, (started, has_started)) = (self.clone(), mpsc::sync_channel(1));
        let body = move || {
            let _ = os::while_alive(helper.home.front.helper(), || {
                helper.home.helper_thread.store(os::this_thread(), SeqCst);
                let _ = started.send(());
                helper.run();
            });
        };
        // The thread inherits the mask, so it never takes a signal that is meant for the program.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let spawned = std::thread::Builder::new()
            .name("ferroce-direct".into())
            .stack_size(STACK)
            .spawn(body);
        mask.thread_set_mask()?;
        let spawned = spawned.map_err(errno)?;
        require!(
            has_started.recv().is_ok(),
            ENOSYS,
            "robust futexes are not available"
        );
        *thread = Some(spawned);
        Ok(())
    }

    fn run(&self) {
        let bell = self.home.front.bell();
        let (mut pause, mut next_look) = (FIRST_PAUSE, None::<Instant>);
        while !self.closing.load(SeqCst) {
            let reasons = bell.swap(0, SeqCst);
            if reasons & LOOK_AT_CQS != 0 {
                os::between_forks(|| {
                    locked(&self.cqs)
                        .iter()
                        .for_each(|(cq, _)| cq.gather_news())
                });
            }
            if reasons & LOOK_AT_KEYS != 0 {
                os::between_forks(|| self.remove_regions(self.home.keys.leaving()));
            }
            let rung = reasons & LOOK_AT_QPS != 0;
            if rung || next_look.is_some_and(|time| time <= Instant::now()) {
                let care = os::between_forks(|| {
                    locked(&self.qps)
                        .values()
                        .map(|qp| qp.tend())
                        .max()
                        .unwrap_or(Care::None)
                });
                let longest = if care == Care::Watched {
                    LONGEST_WATCHING_PAUSE
                } else {
                    LONGEST_PAUSE
                };
                pause = if rung {
                    FIRST_PAUSE
                } else {
                    longest.min(2 * pause)
                };
                next_look = (care != Care::None).then(|| Instant::now() + pause);
            }
            os::sleep_on(
                bell,
                next_look.map(|time| time.saturating_duration_since(Instant::now())),
            );
        }
    }

    /// Ends the QPs that the program did not destroy, and the thread.
    pub fn close(&self) {
        // The thread is the parent's, and so are the QPs: closing a copy of the device ends none.
        if !self.home.is_ours() {
            return;
        }
        self.closing.store(true, SeqCst);
        if let Some(thread) = locked(&self.thread).take() {
            // Garbage may silence the bell.
            while !thread.is_finished() {
                self.home.front.ring(LOOK_AT_QPS);
                std::thread::yield_now();
            }
            let _ = thread.join();
        }
        std::mem::take(&mut *locked(&self.qps))
            .values()
            .for_each(|qp| qp.retire());
        locked(&self.cqs).clear();
    }
}
