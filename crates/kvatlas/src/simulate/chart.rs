//! Charts as SVG. Titles and names must be safe in HTML.

/// Paul Tol's palettes, which stay apart for colour-blind readers.
const COLOURS: [&str; 14] = [
    "#0077bb", "#999933", "#44aa99", "#cc3311", "#ee7733", "#aa4499", "#117733", "#88ccee", "#888888",
    "#882255", "#ddaa33", "#6655cc", "#cc6677", "#33bbee",
];
const WIDTH: f64 = 520.0;

pub(super) struct Series {
    pub(super) name: &'static str,
    pub(super) points: Vec<(f64, f64)>,
}

fn figure(title: &str, height: f64, body: &str) -> String {
    format!(
        "<figure><figcaption>{title}</figcaption>\
         <svg viewBox='0 0 {WIDTH} {height}' role='img' aria-label='{title}'>{body}</svg></figure>\n"
    )
}

fn text(x: f64, y: f64, anchor: &str, text: &str) -> String {
    format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}' dominant-baseline='middle'>{text}</text>")
}

fn colour(number: usize) -> &'static str {
    COLOURS[number % COLOURS.len()]
}

pub(super) fn bars(title: &str, bars: &[(&'static str, f64)], label: fn(f64) -> String) -> String {
    let longest = bars.iter().map(|bar| bar.1).fold(f64::MIN_POSITIVE, f64::max);
    let bar = |(number, &(name, value)): (usize, &(&str, f64))| {
        let (y, length) = (number as f64 * 26.0, value / longest * (WIDTH - 230.0));
        let shape = format!(
            "<rect x='150' y='{}' width='{length:.1}' height='18' fill='{}'/>",
            y + 4.0,
            colour(number)
        );
        text(142.0, y + 13.0, "end", name) + &shape + &text(156.0 + length, y + 13.0, "start", &label(value))
    };
    figure(title, bars.len() as f64 * 26.0, &bars.iter().enumerate().map(bar).collect::<String>())
}

pub(super) fn shares(title: &str, series: &[Series], ticks: &[(f64, String)]) -> String {
    lines(title, series, ticks, |share| format!("{:.0}%", share * 100.0))
}

/// The x axis is logarithmic, and has a mark at each of `ticks`.
pub(super) fn lines(
    title: &str,
    series: &[Series],
    ticks: &[(f64, String)],
    label: fn(f64) -> String,
) -> String {
    let (left, right, top, bottom) = (48.0, WIDTH - 175.0, 10.0, 260.0);
    let [first, last] = [ticks.first(), ticks.last()].map(|tick| tick.map_or(0.0, |tick| tick.0.ln()));
    let highest = series.iter().flat_map(|it| &it.points).map(|point| point.1).fold(0.0, f64::max);
    let highest = ((highest * 10.0).ceil() / 10.0).max(0.1);
    let x = |value: f64| {
        left + (right - left) * ((value.ln() - first) / (last - first).max(1e-9)).clamp(0.0, 1.0)
    };
    let y = |share: f64| bottom - (bottom - top) * share / highest;
    let mut body = String::new();
    for share in (0..=5).map(|step| highest * f64::from(step) / 5.0) {
        body += &format!("<path class='grid' d='M{left} {:.1}H{right}'/>", y(share));
        body += &text(left - 6.0, y(share), "end", &label(share));
    }
    for (value, label) in ticks {
        body += &format!("<path class='grid' d='M{:.1} {top}V{bottom}'/>", x(*value));
        body += &text(x(*value), bottom + 14.0, "middle", label);
    }
    // The first is drawn last, on top.
    for (number, Series { name, points }) in series.iter().enumerate().rev() {
        let points: String =
            points.iter().map(|point| format!("{:.1},{:.1} ", x(point.0), y(point.1))).collect();
        let stroke = format!("fill='none' stroke-width='2' stroke='{}'", colour(number));
        let level = top + 6.0 + 20.0 * number as f64;
        body += &format!(
            "<polyline points='{points}' {stroke}/><path d='M{} {level}h16' {stroke}/>",
            right + 14.0
        );
        body += &text(right + 36.0, level, "start", name);
    }
    figure(title, bottom + 26.0, &body)
}
