//! The tables of a simulation, which the terminal and the report both show.

use kvatlas_sim::{Outcome, Rule};

use super::comparison::Comparison;
use super::recorded::Measured;
use crate::table::percent;

pub(super) struct Table {
    pub(super) caption: String,
    pub(super) head: Vec<&'static str>,
    pub(super) rows: Vec<Row>,
}

pub(super) struct Row {
    pub(super) name: String,
    pub(super) cells: Vec<Cell>,
    pub(super) is_overloaded: bool,
    /// `serve` cannot be set to follow its policy.
    pub(super) is_baseline: bool,
}

pub(super) struct Cell {
    pub(super) text: String,
    /// Of its column, unless all are alike.
    pub(super) is_best: bool,
}

impl Row {
    pub(super) fn notes(&self) -> String {
        let notes = [(self.is_overloaded, "overloaded"), (self.is_baseline, "baseline")];
        Vec::from_iter(notes.iter().filter(|it| it.0).map(|it| it.1)).join(", ")
    }
}

#[derive(Clone, Copy)]
pub(super) struct Figure {
    pub(super) name: &'static str,
    pub(super) of: fn(&Outcome) -> f64,
    pub(super) format: fn(f64) -> String,
    is_more_better: bool,
}

const fn more(name: &'static str, of: fn(&Outcome) -> f64, format: fn(f64) -> String) -> Figure {
    Figure { name, of, format, is_more_better: true }
}

const fn less(name: &'static str, of: fn(&Outcome) -> f64, format: fn(f64) -> String) -> Figure {
    Figure { name, of, format, is_more_better: false }
}

fn seconds(time: f64) -> String {
    format!("{time:.2} s")
}

fn rate(rate: f64) -> String {
    format!("{rate:.2}")
}

pub(super) const TURNS: Figure = more("turns a second", |it| it.turns, rate);
pub(super) const GOODPUT: Figure = more("goodput", |it| it.goodput, rate);
pub(super) const HIT_RATE: Figure = more("hit rate", |it| it.hit_rate, percent);
pub(super) const TTFT_MEAN: Figure = less("TTFT mean", |it| it.ttft_mean, seconds);
pub(super) const TTFT_P99: Figure = less("TTFT p99", |it| it.ttft_p99, seconds);
const IN_TIME: Figure = more("in time", |it| it.in_time, percent);
const TTFT_P50: Figure = less("TTFT p50", |it| it.ttft_p50, seconds);
const TTFT_MAX: Figure = less("longest TTFT", |it| it.ttft_max, seconds);
const LATENCY: Figure = less("latency mean", |it| it.latency_mean, seconds);
const BUSIEST: Figure = less("busiest worker", |it| it.busiest_share, percent);
const REFUSED: Figure = less("refused", |it| it.refusals as f64, |count| count.to_string());

const WITH_USERS: &[Figure] =
    &[GOODPUT, TURNS, IN_TIME, HIT_RATE, TTFT_MEAN, TTFT_P50, TTFT_P99, TTFT_MAX, REFUSED];
const WITH_REQUESTS: &[Figure] =
    &[TTFT_MEAN, IN_TIME, HIT_RATE, TTFT_P50, TTFT_P99, LATENCY, BUSIEST, REFUSED];
/// Those that a capture can tell.
const MEASURABLE: [Figure; 7] = [HIT_RATE, TURNS, IN_TIME, TTFT_MEAN, TTFT_P50, TTFT_P99, LATENCY];

impl Table {
    fn new(
        caption: String,
        first: &'static str,
        figures: &[Figure],
        named: Vec<(String, Rule, &Outcome)>,
    ) -> Self {
        let best = |figure: &Figure| {
            let values = named.iter().map(|it| (figure.of)(it.2));
            let [least, most] =
                [f64::min, f64::max].map(|pick| values.clone().reduce(pick).map(figure.format));
            if least == most {
                None
            } else if figure.is_more_better {
                most
            } else {
                least
            }
        };
        let bests: Vec<_> = figures.iter().map(best).collect();
        let row = |(name, rule, outcome): (String, Rule, &Outcome)| {
            let cell = |(figure, best): (&Figure, &Option<String>)| {
                let text = (figure.format)((figure.of)(outcome));
                Cell { is_best: best.as_ref() == Some(&text), text }
            };
            let cells = figures.iter().zip(&bests).map(cell).collect();
            Row { name, cells, is_overloaded: outcome.overloaded, is_baseline: !rule.is_served() }
        };
        let head = [first].into_iter().chain(figures.iter().map(|it| it.name)).collect();
        Self { caption, head, rows: named.into_iter().map(row).collect() }
    }

    pub(super) fn of_policies(comparison: &Comparison) -> Self {
        let figures = if comparison.case.users.is_some() { WITH_USERS } else { WITH_REQUESTS };
        let named = comparison.ranked().into_iter().map(|(rule, it)| (rule.name().into(), *rule, it));
        Self::new(comparison.caption(), "policy", figures, named.collect())
    }

    pub(super) fn of_fleets(comparisons: &[Comparison], rule: Rule) -> Self {
        let named = comparisons.iter().filter_map(|it| Some((it.case.fleet(), rule, it.outcome_of(rule)?)));
        let caption = format!("What other fleets would give, with the policy {}", rule.name());
        Self::new(caption, "fleet", &MEASURABLE, named.collect())
    }

    pub(super) fn beside_measured(
        caption: String,
        measured: &Measured,
        rule: Rule,
        simulated: &Outcome,
    ) -> Self {
        let Measured { hit_rate, turns, in_time, ttft_mean, ttft_p50, ttft_p99, latency_mean } = *measured;
        let cell = |(value, figure): (Option<f64>, Figure)| Cell {
            text: value.map_or("unknown".into(), figure.format),
            is_best: false,
        };
        let values = [hit_rate, turns, in_time, ttft_mean, ttft_p50, ttft_p99, latency_mean];
        let cells = values.into_iter().zip(MEASURABLE).map(cell).collect();
        let mut table =
            Self::new(caption, "figures", &MEASURABLE, vec![("simulated".into(), rule, simulated)]);
        table
            .rows
            .insert(0, Row { name: "measured".into(), cells, is_overloaded: false, is_baseline: false });
        table
    }
}
