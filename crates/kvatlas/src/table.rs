//! Tables for a terminal.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use crate::reading::printable;

/// The first column is text and stands to the left. The others stand to the right.
pub(crate) fn write(
    out: &mut impl Write,
    head: &[&str],
    rows: impl IntoIterator<Item = impl Serialize>,
) -> io::Result<()> {
    let rows: Vec<_> = [cells(head)].into_iter().chain(rows.into_iter().map(cells)).collect();
    let width = |column: usize| rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max();
    let widths: Vec<_> = (0..).map_while(width).map(|width| width.min(200)).collect();
    for row in &rows {
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            if column == 0 { write!(out, "{cell:width$}") } else { write!(out, "  {cell:>width$}") }?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// One for each field or element, so that what `--json` prints can serve as a row too.
fn cells(row: impl Serialize) -> Vec<String> {
    let values = match json!(row) {
        Value::Object(fields) => fields.into_values().collect(),
        Value::Array(values) => values,
        value => vec![value],
    };
    let cell = |value: Value| match value {
        Value::Null => String::new(),
        Value::String(text) => printable(&text),
        value => value.to_string(),
    };
    values.into_iter().map(cell).collect()
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// With commas between the thousands.
pub(crate) fn grouped(number: usize) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}
