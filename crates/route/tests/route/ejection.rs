//! Ejection by outcomes.

use std::time::Duration;

use kvatlas_fleet::Stream;
use kvatlas_route::{Change, Decision, Demand, Ending, Health, Outcome};

use crate::{Rig, prompt, worker};

impl Rig {
    fn book_on(&self, number: usize) -> Decision {
        let admits = |stream: &Stream, _: &_| stream.worker() == number.to_string();
        let decision = self.ask(&[1], Demand { admits: Some(&admits), ..Demand::default() }).unwrap();
        self.release(&decision);
        decision
    }

    fn answer(&self, number: usize, outcome: Outcome) -> Option<Change> {
        self.router.report_outcome(&self.book_on(number), outcome, self.now)
    }

    fn ejected(&self) -> usize {
        self.streams
            .iter()
            .filter(|it| self.router.standing(it, self.now).unwrap().health == Health::Ejected)
            .count()
    }
}

#[test]
fn trials_come_one_at_a_time_and_ever_more_seldom_until_one_succeeds() {
    let (mut rig, cached) = (Rig::new(2), prompt(&[(1, 100)]));
    rig.store(0, &cached);
    let early = rig.book_on(0);
    rig.pass(Duration::from_secs(1));
    let outcomes = [Outcome::Failure, Outcome::Success, Outcome::Failure, Outcome::Unknown, Outcome::Failure];
    assert_eq!(outcomes.map(|outcome| rig.answer(0, outcome)), [None; 5]);
    assert_eq!(rig.answer(0, Outcome::Failure), Some(Change::Ejected));
    assert_eq!(rig.router.report_outcome(&early, Outcome::Success, rig.now), None);
    let mut trials = Vec::new();
    for second in 1..=200 {
        rig.pass(Duration::from_secs(1));
        let decisions = [(); 3].map(|()| rig.route(&cached));
        for decision in &decisions {
            rig.router.release(decision.lease, Ending::Failed, rig.now);
            if worker(decision) == 0 {
                trials.push(second);
                rig.router.report_outcome(decision, Outcome::Failure, rig.now);
            }
        }
    }
    assert_eq!(trials, [5, 15, 35, 75, 135, 195]);
    rig.pass(Duration::from_secs(60));
    // A trial that shows nothing leaves its place to the next request.
    assert_eq!((rig.answer(0, Outcome::Unknown), rig.ejected()), (None, 0));
    assert_eq!(rig.answer(0, Outcome::Success), Some(Change::Readmitted));
}

#[test]
fn a_request_that_only_seemed_to_hang_takes_its_failure_back() {
    let mut rig = Rig::new(2);
    let slow = [(); 3].map(|()| rig.book_on(0));
    rig.pass(Duration::from_secs(30));
    slow.iter().for_each(|it| _ = rig.router.report_outcome(it, Outcome::Failure, rig.now));
    assert_eq!(rig.router.report_outcome(&slow[0], Outcome::LateSuccess, rig.now), Some(Change::Readmitted));
}

#[test]
fn failures_leave_the_last_worker_and_doubtful_errors_half_of_them() {
    for (outcome, ejected) in [(Outcome::Failure, 7), (Outcome::Doubtful, 4)] {
        let rig = Rig::new(8);
        (0..80).for_each(|number| _ = rig.answer(number % 8, outcome));
        assert_eq!(rig.ejected(), ejected);
    }
}
