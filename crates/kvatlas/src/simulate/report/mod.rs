//! A simulation's results as one HTML page, which loads nothing and runs nothing.

mod chart;
mod destination;

use self::chart::{Axis, Series, Subject};
pub(super) use self::destination::Destination;
use super::comparison::{Comparison, Dimension};
use super::results::{MARKS, Results};
use super::tables::{Cell, Figure, GOODPUT, HIT_RATE, Row, TTFT_MEAN, TTFT_P99, TURNS, Table};

const HEAD: &str = concat!(
    "<!doctype html>\n<html lang='en'><meta charset='utf-8'><meta name='viewport' content='width=device-width'>\n",
    "<title>kvatlas simulation</title>\n<style>\n",
    include_str!("report.css"),
    "</style>\n<h1>kvatlas simulation</h1>\n"
);

pub(super) fn page(results: &Results) -> String {
    let answer: String =
        results.sizings.iter().map(|it| it.sentence()).chain([results.target()]).map(paragraph).collect();
    [
        format!("{HEAD}<section id='answer'>{answer}</section>\n"),
        results.premises().into_iter().map(paragraph).collect(),
        paragraph(format!("The best value of each column is marked. {MARKS}")),
        results.recorded_tables().iter().map(table).collect(),
        Dimension::ALL.map(|dimension| overview(dimension, &results.comparisons)).concat(),
        results.comparisons[..results.asked_for].iter().map(section).collect(),
        format!("<h2>The model</h2>\n{}</html>\n", paragraph(results.model())),
    ]
    .concat()
}

fn paragraph(text: impl AsRef<str>) -> String {
    format!("<p>{}</p>\n", text.as_ref().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"))
}

fn table(Table { caption, head, rows }: &Table) -> String {
    let cell = |Cell { text, is_best }: &Cell| {
        if *is_best { format!("<td><strong>{text}</strong>") } else { format!("<td>{text}") }
    };
    let row = |row: &Row| {
        let (name, notes, cells) = (&row.name, row.notes(), row.cells.iter().map(cell).collect::<String>());
        format!(
            "<tr class='{}'><th scope='row'>{name}<small>{notes}</small>{cells}\n",
            notes.replace(',', "")
        )
    };
    let head: String = head.iter().map(|name| format!("<th scope='col'>{name}")).collect();
    format!(
        "<h2>{caption}</h2>\n<div class='scrolls' tabindex='0' role='region' aria-label='{caption}'>\
         <table><thead><tr>{head}<tbody>\n{}</table></div>\n",
        rows.iter().map(row).collect::<String>()
    )
}

fn whole_percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn section(comparison: &Comparison) -> String {
    let ranked = comparison.ranked();
    let bars = |title, figure: Figure, pooled: Option<f64>| {
        let of_policies = ranked.iter().map(|(rule, it)| (Subject(Some(*rule)), (figure.of)(it)));
        chart::bars(
            title,
            &Vec::from_iter(of_policies.chain(pooled.map(|it| (Subject(None), it)))),
            figure.format,
        )
    };
    let distribution = comparison.outcomes.iter().map(|(rule, it)| Series {
        subject: Subject(Some(*rule)),
        points: it
            .ttft_percentiles
            .iter()
            .zip(0..)
            .map(|(&time, at)| (time, f64::from(at) / 100.0))
            .collect(),
    });
    let series = Vec::from_iter(distribution);
    let times = Axis::of_seconds(series.iter().flat_map(|it| &it.points).map(|it| it.0));
    [
        table(&Table::of_policies(comparison)),
        bars("Hit rate", HIT_RATE, comparison.pooled_hit_rate),
        bars("Mean TTFT", TTFT_MEAN, None),
        bars("99th percentile of TTFT", TTFT_P99, None),
        chart::lines(
            "Requests with their first token by then",
            &series,
            &times,
            &Axis::from_zero([1.0].into_iter(), whole_percent),
        ),
    ]
    .concat()
}

/// Empty unless the cases differ in this dimension.
fn overview(dimension: Dimension, all: &[Comparison]) -> String {
    let mut cases = dimension.along(all);
    cases.sort_by_key(|it| dimension.of(&it.case));
    if cases.len() < 2 {
        return String::new();
    }
    let place = |it: &Comparison| dimension.of(&it.case) as f64;
    let x = Axis::at(cases.iter().map(|it| place(it)).collect(), abbreviated);
    let line = |subject, value: &dyn Fn(&Comparison) -> Option<f64>| {
        Some(Series {
            subject,
            points: cases.iter().map(|it| Some((place(it), value(it)?))).collect::<Option<_>>()?,
        })
    };
    let lines = |figure: Figure| {
        let of_policy = |&(rule, _): &_| line(Subject(Some(rule)), &|it| it.outcome_of(rule).map(figure.of));
        Vec::from_iter(cases[0].outcomes.iter().filter_map(of_policy))
    };
    let values = |series: &[Series]| {
        Vec::from_iter(series.iter().flat_map(|it| &it.points).map(|it| it.1)).into_iter()
    };
    let by = match dimension {
        Dimension::Users => "the number of users",
        Dimension::CacheTokens => "the tokens in each cache",
        Dimension::Workers => "the number of workers",
    };
    let from_zero = |name: &str, series: Vec<Series>, label| {
        chart::lines(&format!("{name}, by {by}"), &series, &x, &Axis::from_zero(values(&series), label))
    };
    let mut html = format!("<h2>By {by}</h2>\n");
    if cases[0].case.users.is_some() {
        html += &from_zero("Goodput", lines(GOODPUT), abbreviated as fn(f64) -> String);
        html += &from_zero("Turns a second", lines(TURNS), abbreviated);
    }
    for (name, series) in [("Mean TTFT", lines(TTFT_MEAN)), ("99th percentile of TTFT", lines(TTFT_P99))] {
        html += &chart::lines(&format!("{name}, by {by}"), &series, &x, &Axis::of_seconds(values(&series)));
    }
    let pooled = line(Subject(None), &|it| it.pooled_hit_rate);
    html + &from_zero("Hit rate", lines(HIT_RATE).into_iter().chain(pooled).collect(), whole_percent)
}

fn abbreviated(number: f64) -> String {
    let (unit, suffix) =
        [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|it| number >= it.0).unwrap_or((1.0, ""));
    let precision = if unit > 1.0 { 10.0 } else { 100.0 };
    format!("{}{suffix}", (number / unit * precision).round() / precision)
}
