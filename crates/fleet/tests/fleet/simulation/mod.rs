//! Random faults against engines whose true answers are known.
//!
//! A scored stream must be right for the batch that it claims to have reached, and must have
//! reached every batch that it has heard of. `SCHEDULES` says how many seeds to run.

mod engine;
mod link;

use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use kvatlas_fleet::{Fleet, Limits, Prompt, State, StreamOptions, UPKEEP_INTERVAL};

use self::engine::{Layout, Process, RootRepeats};
use self::link::{Link, Weather};
use crate::rig::{MODEL, hit_of};
use crate::snapshots::{restore, save};

const STEPS: usize = 500;
/// Less than any real engine takes.
const START_UP_TIME: Duration = Duration::from_secs(6);
const LAYOUTS: [Layout; 6] =
    [Layout::Plain, Layout::Plain, Layout::Window, Layout::Mamba, Layout::Offload(1), Layout::Offload(2)];

/// How many hits were compared, so that an index which scores nothing cannot pass.
#[derive(Debug, Default)]
struct Compared {
    exact: u64,
    partial: u64,
    partial_in_full: u64,
}

struct Schedule {
    seed: u64,
    rng: Rng,
    weather: Weather,
    layout: Layout,
    root_repeats: RootRepeats,
    limits: Limits,
    prompts: Vec<Vec<u32>>,
    links: Vec<Link>,
    snapshots: Vec<Vec<u8>>,
    now: Instant,
    timestamp: f64,
}

impl Schedule {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut odds = |most: f64| if rng.bool() { most * rng.f64() } else { 0.0 };
        let weather = Weather {
            loss: odds(0.2),
            repetition: odds(0.2),
            corruption: odds(0.03),
            replay_loss: odds(0.3),
            replay_silence: odds(1.0),
        };
        let (layout, prompts) = (rng.choice(LAYOUTS).unwrap(), engine::prompts(&mut rng));
        let root_repeats =
            rng.choice([RootRepeats::Never, RootRepeats::Copies, RootRepeats::Reports]).unwrap();
        let memory_bytes = if rng.usize(..10) == 0 { 8 << 10 } else { usize::MAX };
        let limits = Limits { memory_bytes, ..Limits::default() };
        let fleet = Rc::new(Fleet::new(limits));
        let link = |_| {
            let stream = fleet.open("w", 0, MODEL, StreamOptions::default());
            let replay_buffer = rng.choice([None, Some(3), Some(20), Some(usize::MAX)]).unwrap();
            Link::new(
                fleet.clone(),
                stream,
                Process::new((layout, root_repeats), &prompts, rng.u64(..2)),
                replay_buffer,
            )
        };
        let links: Vec<_> = (0..3).map(link).collect();
        let snapshots = links.iter().map(|link| save(&link.stream)).collect();
        Self {
            seed,
            rng,
            weather,
            layout,
            root_repeats,
            limits,
            prompts,
            links,
            snapshots,
            now: Instant::now(),
            timestamp: 0.0,
        }
    }

    fn step(&mut self) {
        let (at, rng) = (self.rng.usize(..self.links.len()), &mut self.rng);
        let (link, weather, now) = (&mut self.links[at], self.weather, self.now);
        match rng.usize(..1000) {
            0..250 => {
                self.timestamp += 1.0;
                link.publish(weather, rng, self.timestamp);
            }
            250..600 => _ = link.deliver_live(weather, rng, now),
            600..820 => _ = (0..rng.usize(1..10)).all(|_| link.deliver_replay(weather, rng, now)),
            820..900 => link.connect(now),
            900..960 => self.pass(Duration::from_millis(self.seed % 900 + 50)),
            960..972 => link.disconnect(now),
            972..982 => {
                link.kill();
                // A machine that loses power closes no connection.
                if rng.bool() {
                    link.disconnect(now);
                }
                (0..4).for_each(|_| self.pass(START_UP_TIME / 4));
                let process =
                    Process::new((self.layout, self.root_repeats), &self.prompts, self.rng.u64(..2));
                self.links[at].processes.push(process);
            }
            982..995 => self.snapshots = self.links.iter().map(|link| save(&link.stream)).collect(),
            _ => self.restart_service(),
        }
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.links.iter_mut().for_each(|link| link.tick(self.now));
        self.links[0].fleet.upkeep(self.now);
    }

    fn restart_service(&mut self) {
        let fleet = Rc::new(Fleet::new(self.limits));
        for (link, snapshot) in self.links.iter_mut().zip(&self.snapshots) {
            link.disconnect(self.now);
            let restored = restore(&fleet, snapshot).unwrap().pop();
            link.stream = restored.unwrap_or_else(|| fleet.open("w", 0, MODEL, StreamOptions::default()));
            link.fleet = fleet.clone();
        }
    }

    fn check(&self, compared: &mut Compared) {
        for link in self.links.iter().filter(|link| link.stream.state().is_scored()) {
            let (report, context) = (link.stream.report(), (self.seed, self.layout, self.root_repeats));
            assert!(report.last_seq >= link.newest_heard, "{context:?}: scored although it is behind");
            let process = &link.processes[link.followed];
            let batch = process.batches.get(report.last_seq.unwrap() as usize);
            let batch = batch.unwrap_or_else(|| panic!("{context:?}: scored from another process"));
            // A clear ends the doubt of a late join, unless an event has shown that there is a tier.
            let tier_may_be_unseen = matches!(self.layout, Layout::Offload(_))
                && process.was_cleared
                && report.offloaded_blocks == 0;
            // An unconfirmed copy is taken to be gone once the cache has turned over, but these engines evict at random.
            let copy_may_be_unseen = self.root_repeats == RootRepeats::Copies;
            for (tokens, &truth) in self.prompts.iter().zip(&batch.truth) {
                let score = hit_of(&link.fleet, &link.stream, Prompt { tokens, ..Prompt::default() }).total();
                if report.state == State::Exact && !tier_may_be_unseen && !copy_may_be_unseen {
                    assert_eq!(score, truth, "{context:?}: {tokens:?} in {report:?}");
                    compared.exact += u64::from(truth > 0);
                } else {
                    assert!(
                        score <= truth,
                        "{context:?}: {score} is above {truth} for {tokens:?} in {report:?}"
                    );
                    compared.partial += u64::from(truth > 0);
                    compared.partial_in_full += u64::from(truth > 0 && score == truth);
                }
            }
        }
    }

    /// Once the faults end, every stream that can replay catches up with its engine within 5 s.
    fn settle(&mut self) {
        let calm = Weather::default();
        for _ in 0..Duration::from_secs(5).as_millis() / UPKEEP_INTERVAL.as_millis() {
            for link in &mut self.links {
                if !link.is_current() {
                    link.disconnect(self.now);
                    link.connect(self.now);
                }
                let rng = &mut self.rng;
                while link.deliver_live(calm, rng, self.now) || link.deliver_replay(calm, rng, self.now) {}
            }
            self.pass(UPKEEP_INTERVAL);
        }
        for link in self.links.iter().filter(|link| link.replay_buffer.is_some()) {
            let (report, published) = (link.stream.report(), link.processes.last().unwrap().batches.len());
            assert_eq!(report.last_seq, (published as u64).checked_sub(1), "{}: not caught up", self.seed);
            assert!(report.state.is_scored() || published == 0, "{}: {report:?}", self.seed);
        }
    }
}

#[test]
fn no_score_exceeds_the_truth_and_exact_ones_equal_it() {
    let schedules = std::env::var("SCHEDULES").map_or(300, |count| count.parse().unwrap());
    let mut compared = Compared::default();
    for seed in 0..schedules {
        let mut schedule = Schedule::new(seed);
        for _ in 0..STEPS {
            schedule.step();
            schedule.check(&mut compared);
        }
        schedule.settle();
        schedule.check(&mut compared);
    }
    println!("{schedules} schedules: {compared:?}");
    assert!(compared.exact > 100 * schedules && compared.partial_in_full > 100 * schedules);
}
