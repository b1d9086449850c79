//! Charts whose text keeps its size at any width. Titles and names must be safe in HTML.

use kvatlas_sim::Rule;

/// Paul Tol's palettes, which stay apart for colour-blind readers.
const COLOURS: [&str; 14] = [
    "#0077bb", "#999933", "#44aa99", "#cc3311", "#ee7733", "#aa4499", "#117733", "#88ccee", "#888888",
    "#882255", "#ddaa33", "#6655cc", "#cc6677", "#33bbee",
];
/// More would touch each other on a phone.
const MAX_LABELS: usize = 5;

/// A policy has the same colour in every chart. `None` is the pooled cache.
#[derive(Clone, Copy)]
pub(super) struct Subject(pub(super) Option<Rule>);

impl Subject {
    fn name(self) -> &'static str {
        self.0.map_or("pooled", Rule::name)
    }

    fn colour(self) -> &'static str {
        Rule::all().position(|it| Some(it) == self.0).map_or("currentColor", |at| COLOURS[at % COLOURS.len()])
    }

    fn is_dashed(self) -> bool {
        !self.0.is_some_and(Rule::is_served)
    }
}

pub(super) struct Series {
    pub(super) subject: Subject,
    pub(super) points: Vec<(f64, f64)>,
}

/// It runs from its first tick to its last.
pub(super) struct Axis {
    ticks: Vec<f64>,
    is_logarithmic: bool,
    label: fn(f64) -> String,
}

impl Axis {
    pub(super) fn at(ticks: Vec<f64>, label: fn(f64) -> String) -> Self {
        Self { ticks, is_logarithmic: true, label }
    }

    pub(super) fn from_zero(values: impl Iterator<Item = f64>, label: fn(f64) -> String) -> Self {
        let highest = values.fold(0.05, f64::max);
        let unit = 10_f64.powf(highest.log10().floor());
        let step = [0.2, 0.5, 1.0, 2.0]
            .map(|it| it * unit)
            .into_iter()
            .find(|step| highest <= 5.0 * step)
            .unwrap_or(unit);
        let ticks = (0..=(highest / step).ceil() as u32).map(|at| f64::from(at) * step).collect();
        Self { ticks, is_logarithmic: false, label }
    }

    /// By powers of ten, since an overloaded case waits a hundred times as long as the others.
    pub(super) fn of_seconds(values: impl Iterator<Item = f64> + Clone) -> Self {
        let last = values.clone().fold(0.1, f64::max).log10().ceil() as i32;
        let first =
            (values.fold(f64::MAX, f64::min).max(0.01).log10().floor() as i32).clamp(last - 4, last - 1);
        Self::at((first..=last).map(|power| 10_f64.powi(power)).collect(), |time| format!("{time} s"))
    }

    /// From 0 to 100.
    fn place(&self, value: f64) -> f64 {
        let scale = |value: f64| if self.is_logarithmic { value.max(f64::MIN_POSITIVE).ln() } else { value };
        let [first, last] = [self.ticks.first(), self.ticks.last()].map(|it| it.map_or(0.0, |&it| scale(it)));
        100.0 * ((scale(value) - first) / (last - first).max(1e-9)).clamp(0.0, 1.0)
    }
}

pub(super) fn bars(title: &str, bars: &[(Subject, f64)], label: fn(f64) -> String) -> String {
    let longest = bars.iter().map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
    let bar = |&(subject, value): &(Subject, f64)| {
        let (name, colour, width) = (subject.name(), subject.colour(), 100.0 * value / longest);
        format!(
            "<span>{name}</span><div style='width:{width:.1}%;background:{colour}'></div><span>{}</span>",
            label(value)
        )
    };
    let bars: String = bars.iter().map(bar).collect();
    format!("<figure><figcaption>{title}</figcaption><div class='bars'>{bars}</div></figure>\n")
}

pub(super) fn lines(title: &str, series: &[Series], x: &Axis, y: &Axis) -> String {
    let mut marks = String::new();
    for &tick in &y.ticks {
        let (at, label) = (100.0 - y.place(tick), (y.label)(tick));
        marks += &format!(
            "<line x2='100%' y1='{at:.1}%' y2='{at:.1}%'/><text x='-6' y='{at:.1}%' dy='4' text-anchor='end'>{label}</text>"
        );
    }
    let mut labelled = f64::MIN;
    for &tick in &x.ticks {
        let at = x.place(tick);
        marks += &format!("<line x1='{at:.1}%' x2='{at:.1}%' y2='100%'/>");
        if at - labelled >= 100.0 / MAX_LABELS as f64 {
            labelled = at;
            marks += &format!(
                "<text x='{at:.1}%' y='100%' dy='18' text-anchor='middle'>{}</text>",
                (x.label)(tick)
            );
        }
    }
    let line = |Series { subject, points }: &Series| {
        let points: String =
            points.iter().map(|it| format!("{:.1},{:.1} ", x.place(it.0), 100.0 - y.place(it.1))).collect();
        let dashes = if subject.is_dashed() { "5 4" } else { "none" };
        format!("<polyline points='{points}' stroke='{}' stroke-dasharray='{dashes}'/>", subject.colour())
    };
    let key = |Series { subject, .. }: &Series| {
        let style = if subject.is_dashed() { "dashed" } else { "solid" };
        format!("<li><i style='color:{};border-top-style:{style}'></i>{}", subject.colour(), subject.name())
    };
    // The first is drawn last, on top.
    let lines: String = series.iter().rev().map(line).collect();
    let legend: String = series.iter().map(key).collect();
    format!(
        "<figure><figcaption>{title}</figcaption><div class='plot'><svg width='100%' height='230' role='img' aria-label='{title}'>\
         {marks}<svg viewBox='0 0 100 100' preserveAspectRatio='none'>{lines}</svg></svg></div><ul class='legend'>{legend}</ul></figure>\n"
    )
}
