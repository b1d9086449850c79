//! Medians, ratios and the tables that show them.

use anyhow::Result;

pub struct Results {
    runs: usize,
    pub ratios: Vec<Ratio>,
}

/// The better peer's cost over ours.
pub struct Ratio {
    pub name: String,
    pub value: f64,
    pub target: f64,
}

pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

pub fn print_head(title: &str, columns: &[&str]) {
    println!("\n| {title} | {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len()));
}

/// With about three significant digits.
pub fn print_row(name: &str, values: &[f64], verdict: &str) {
    let digits = |value: f64| usize::from(value < 100.0) + usize::from(value < 10.0);
    let cells: String =
        values.iter().map(|&value| format!(" {value:.*} |", digits(value)).replace("NaN ", "")).collect();
    println!("| {name} |{cells}{verdict}");
}

/// The last two cells of a row whose ratio should stay low.
pub fn within(ratio: f64, target: f64) -> String {
    format!(" {ratio:.2}× | {target}×{} |", if ratio <= target { "" } else { ", missed" })
}

impl Results {
    pub fn new(runs: usize) -> Self {
        Self { runs, ratios: Vec::new() }
    }

    /// The median of each figure, for each subject. They take turns, so that they share any noise.
    pub fn medians<S, const N: usize>(
        &self,
        subjects: &[S],
        mut measure: impl FnMut(&S) -> Result<[f64; N]>,
    ) -> Result<Vec<[f64; N]>> {
        let mut samples = vec![Vec::new(); subjects.len()];
        for _ in 0..self.runs {
            for (subject, samples) in subjects.iter().zip(&mut samples) {
                samples.push(measure(subject)?);
            }
        }
        let median =
            |runs: &[[f64; N]], at: usize| quantile(runs.iter().map(|figures| figures[at]).collect(), 0.5);
        Ok(samples.iter().map(|runs| std::array::from_fn(|at| median(runs, at))).collect())
    }

    /// Prints the peers' costs, ours, the floor and the ratio.
    pub fn compare(
        &mut self,
        (group, name): (&str, &str),
        peers: &[f64],
        ours: f64,
        floor: f64,
        target: f64,
    ) {
        let value = peers.iter().copied().fold(f64::NAN, f64::min) / ours;
        let verdict = format!(" {value:.2}× | {target}×{} |", if value >= target { "" } else { ", missed" });
        print_row(name, &[peers, &[ours, floor]].concat(), &verdict);
        let without_unit = name.split(',').next().unwrap_or(name);
        self.ratios.push(Ratio { name: format!("{group}: {without_unit}"), value, target });
    }
}
