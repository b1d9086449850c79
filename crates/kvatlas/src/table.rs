//! Tables for a terminal.

use std::io::{self, Write};

use crate::reading::printable;

/// The first column is text and stands to the left. The others stand to the right.
pub(crate) fn write(
    out: &mut impl Write,
    head: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> io::Result<()> {
    let head = head.iter().map(ToString::to_string).collect();
    let rows: Vec<Vec<_>> =
        [head].into_iter().chain(rows).map(|row| row.iter().map(|it| printable(it)).collect()).collect();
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

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}
