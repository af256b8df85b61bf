//! A test case, and the runs it stands for: one for each release it applies to.

use crate::{Device, Direct, Guest, Image, Machine, Provider, Release, Setup, host};
use anyhow::Result;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// It is given its guests and its deadline.
type Body = dyn Fn(&mut [Guest], Duration) -> Result<()> + Send + Sync;

/// Unless told otherwise, a case runs on ferroce and an rxe device: on Debian 12 and sid in
/// `make test`, and also on Debian 13 and Linux 5.10 in `make test-all`.
#[derive(Clone)]
pub struct Case {
    name: String,
    body: Arc<Body>,
    guests: usize,
    releases: Vec<Release>,
    quick_releases: Vec<Release>,
    image: Image,
    device: Device,
    setup: Setup,
    provider: Provider,
    variables: Vec<(String, String)>,
    deadline: Duration,
    spoils_guest: bool,
}

impl Case {
    /// A bash script that passes by exiting 0.
    pub fn script(name: impl Into<String>, script: impl Into<String>) -> Self {
        let script = script.into();
        Self::new(name, move |guest| guest.run(&script).map(drop))
    }

    /// A function that drives one guest.
    pub fn new(
        name: impl Into<String>,
        body: impl Fn(&mut Guest) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::with_guests(name, 1, Arc::new(move |guests, _| body(&mut guests[0])))
    }

    /// A function that drives two linked guests.
    pub fn pair(
        name: impl Into<String>,
        body: impl Fn(&mut Guest, &mut Guest) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let both = move |guests: &mut [Guest], _| {
            let [first, second] = guests.get_disjoint_mut([0, 1])?;
            body(first, second)
        };
        Self::with_guests(name, 2, Arc::new(both))
    }

    /// A function that runs once, on the host, after the release build. It keeps its own deadline.
    pub fn host(
        name: impl Into<String>,
        body: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::with_guests(name, 0, Arc::new(move |_, _| body())).on(&[Release::Debian12])
    }

    /// A function that runs scripts on the direct device: on the host, unless [`Self::in_guest`].
    pub fn direct(
        name: impl Into<String>,
        body: impl Fn(&mut Direct) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let placed = move |guests: &mut [Guest], deadline| match guests {
            [] => body(&mut Direct::Host(deadline)),
            [guest, ..] => body(&mut Direct::Guest(guest)),
        };
        let name = format!("direct::{}", name.into());
        Self::with_guests(name, 0, Arc::new(placed)).on(&[Release::Debian12])
    }

    /// A bash script on the direct device that passes by exiting 0.
    pub fn direct_script(name: impl Into<String>, script: impl Into<String>) -> Self {
        let script = script.into();
        Self::direct(name, move |direct| direct.run(&script).map(drop))
    }

    /// Moves a [`Self::direct`] case to Debian 13 and sid, with no RDMA module loaded.
    pub fn in_guest(mut self) -> Self {
        self.guests = 1;
        self.bare().on(&[Release::Debian13, Release::Sid])
    }

    fn with_guests(name: impl Into<String>, guests: usize, body: Arc<Body>) -> Self {
        Self {
            name: name.into(),
            body,
            guests,
            releases: Release::ALL.into(),
            quick_releases: vec![Release::Debian12, Release::Sid],
            image: Image::Standard,
            device: Device::Rxe,
            setup: Setup::Ready,
            provider: Provider::Ferroce,
            variables: Vec::new(),
            deadline: Duration::from_secs(120),
            spoils_guest: false,
        }
    }

    /// Runs on these releases only.
    pub fn on(mut self, releases: &[Release]) -> Self {
        self.releases = releases.into();
        self
    }

    /// Leaves the case to `make test-all`.
    pub fn slow(self) -> Self {
        self.quick_on(&[])
    }

    /// Is in `make test` on these releases only, and in `make test-all` on the rest.
    pub fn quick_on(mut self, releases: &[Release]) -> Self {
        self.quick_releases.retain(|quick| releases.contains(quick));
        self
    }

    pub fn stock(mut self) -> Self {
        self.provider = Provider::Stock;
        self
    }

    /// Has `siw0` in place of `rxe0`. `make test` builds that kernel for Debian 12 only.
    pub fn siw(mut self) -> Self {
        self.device = Device::Siw;
        self.quick_on(&[Release::Debian12])
    }

    /// See [`Image::Middleware`]. Only `make test-all` builds it, for Debian 13 and sid.
    pub fn middleware(mut self) -> Self {
        self.image = Image::Middleware;
        self.on(&[Release::Debian13, Release::Sid]).slow()
    }

    /// See [`Setup::Bare`].
    pub fn bare(mut self) -> Self {
        self.setup = Setup::Bare;
        self
    }

    /// See [`Setup::Systemd`]. The guest is new, and serves no other case.
    pub fn systemd(mut self) -> Self {
        self.setup = Setup::Systemd;
        self.on(&[Release::Debian13]).spoils_guest()
    }

    /// Leaves changes behind, so that the next case needs a new boot.
    pub fn spoils_guest(mut self) -> Self {
        self.spoils_guest = true;
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Seconds for the whole case, not counting its first boot.
    pub fn deadline(mut self, seconds: u64) -> Self {
        self.deadline = Duration::from_secs(seconds);
        self
    }

    /// Every run of these cases, in an order that needs few boots. Pairs depend most on the host's
    /// timing, so they come first, and a long run does not fail at its very end.
    pub fn plan(cases: &[Self]) -> Vec<Run> {
        let mut runs: Vec<_> = cases.iter().flat_map(Self::runs).collect();
        runs.sort_by_key(|run| {
            (
                run.case.guests != 2,
                run.case.guests,
                run.machine,
                run.case.spoils_guest,
            )
        });
        runs
    }

    fn runs(&self) -> Vec<Run> {
        let mut runs = Vec::new();
        for &release in &self.releases {
            let (device, setup) = (self.device, self.setup);
            let run = |place: &str, quick, case| Run {
                name: format!("{place}::{}", self.name),
                quick,
                machine: Machine {
                    release,
                    image: self.image,
                    device,
                    setup,
                },
                case,
            };
            let place = if self.guests == 0 {
                "host"
            } else {
                release.name()
            };
            runs.push(run(
                place,
                self.quick_releases.contains(&release),
                self.clone(),
            ));
        }
        runs
    }
}

/// One case on one release.
pub struct Run {
    pub name: String,
    /// Whether `make test` has it.
    pub quick: bool,
    machine: Machine,
    case: Case,
}

/// The guests that the last run left for the next.
#[derive(Default)]
pub struct Guests(Vec<Guest>);

impl Run {
    pub fn execute(&self, kept: &mut Guests) -> Result<()> {
        host::build()?;
        let case = &self.case;
        let on_stock = std::env::var_os("GUEST_STOCK").is_some();
        let provider = if on_stock {
            Provider::Stock
        } else {
            case.provider
        };
        let mut guests = self.take_or_boot(kept)?;
        // Both ends of a pair spin. With a second pair, an end can stand still for longer than a retry.
        static ONE_PAIR: Mutex<()> = Mutex::new(());
        let _alone = (case.guests == 2).then(|| ONE_PAIR.lock());
        let prepared = guests
            .iter_mut()
            .try_for_each(|guest| guest.reset(provider));
        let verdict = prepared.and_then(|()| {
            for guest in &mut guests {
                for (name, value) in &case.variables {
                    guest.set_env(name, value);
                }
                guest.allow(case.deadline);
            }
            (case.body)(&mut guests, case.deadline)
        });
        // A case that failed may not have undone its changes.
        if verdict.is_ok() && !case.spoils_guest && !guests.iter().any(Guest::is_lost) {
            kept.0 = guests;
        }
        verdict
    }

    fn take_or_boot(&self, kept: &mut Guests) -> Result<Vec<Guest>> {
        let guests = std::mem::take(&mut kept.0);
        let fits = |guest: &Guest| guest.machine() == self.machine;
        if guests.len() == self.case.guests && guests.iter().all(fits) {
            return Ok(guests);
        }
        drop(guests);
        Ok(match self.case.guests {
            0 => Vec::new(),
            1 => vec![Guest::boot(self.machine)?],
            _ => Guest::boot_pair(self.machine)?.into(),
        })
    }
}
