//! Which fault strikes when. A seed fixes the draws, but not which request meets each: that is up to the scheduler.

use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::setup::Setup;

/// A storm that has writes left ends anyway, since its phase may need no more.
const LONGEST_STORM: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    KillBeforeWrite,
    KillAfterWrite,
    /// The request is not passed on.
    Refuse(u16),
    /// The write is stored, and the connection breaks.
    DropReply,
    /// The write is stored, and the reply says that it timed out.
    MisreportWrite,
    /// The manager that sent the write is suspended, often for longer than its Lease lasts.
    Freeze,
    RestartApiServer,
    RestartWebhooks,
    FailExtension,
    CutOffWorkload,
    ExpireWatch,
    DelayWatch,
}

/// Each with its chance in a thousand.
const AT_WRITES: [(Fault, u32); 11] = [
    (Fault::KillBeforeWrite, 6),
    (Fault::KillAfterWrite, 12),
    (Fault::Refuse(409), 30),
    (Fault::Refuse(429), 30),
    (Fault::Refuse(500), 30),
    (Fault::DropReply, 40),
    (Fault::MisreportWrite, 20),
    (Fault::CutOffWorkload, 12),
    (Fault::Freeze, 12),
    (Fault::FailExtension, 20),
    (Fault::RestartWebhooks, 1),
];
const AT_READS: [(Fault, u32); 2] = [(Fault::Refuse(429), 20), (Fault::Refuse(500), 20)];
const AT_EVENTS: [(Fault, u32); 2] = [(Fault::ExpireWatch, 10), (Fault::DelayWatch, 50)];

pub struct Weather {
    setup: Setup,
    dice: StdRng,
    /// What is left of the storm: writes, and time.
    storm: (u32, Instant),
    /// Counts writes in storms down to the one that restarts the API server.
    restart_after: Option<u32>,
    pub injected: Vec<Fault>,
}

impl Weather {
    pub fn new(seed: u64, restarts_api_server: bool) -> Self {
        let mut dice = StdRng::seed_from_u64(seed);
        let restart_after = restarts_api_server.then(|| dice.random_range(1..100));
        Self { setup: Setup::of(seed), dice, storm: (0, Instant::now()), restart_after, injected: Vec::new() }
    }

    /// It ends by itself, often in the middle of the work, so that no later restart hides a lost wake-up.
    pub fn start_storm(&mut self) {
        self.storm = (self.dice.random_range(30..200), Instant::now() + LONGEST_STORM);
    }

    pub fn end_storm(&mut self) {
        self.storm.0 = 0;
    }

    pub fn at_write(&mut self) -> Option<Fault> {
        self.storm.0 = self.storm.0.saturating_sub(1);
        self.restart_after =
            self.restart_after.and_then(|writes| writes.checked_sub(self.is_stormy().into()));
        let is_restart_due = self.restart_after.take_if(|writes| *writes == 0).is_some();
        self.draw(if is_restart_due { &[(Fault::RestartApiServer, 1000)] } else { &AT_WRITES })
    }

    pub fn at_read(&mut self) -> Option<Fault> {
        self.draw(&AT_READS)
    }

    pub fn at_event(&mut self) -> Option<Fault> {
        self.draw(&AT_EVENTS)
    }

    /// A number from 0 to 1, for how long a fault lasts or where it strikes.
    pub fn share(&mut self) -> f64 {
        self.dice.random()
    }

    fn is_stormy(&self) -> bool {
        self.storm.0 > 0 && Instant::now() < self.storm.1
    }

    fn draw(&mut self, chances: &[(Fault, u32)]) -> Option<Fault> {
        let mut thousand = chances.iter().flat_map(|&(fault, chance)| (0..chance).map(move |_| fault));
        let fault = self.is_stormy().then(|| thousand.nth(self.dice.random_range(0..1000)))??;
        let applies = match fault {
            Fault::Freeze => self.setup.has_two_managers,
            Fault::FailExtension => self.setup.has_extension,
            _ => true,
        };
        self.injected.extend(applies.then_some(fault));
        applies.then_some(fault)
    }
}
