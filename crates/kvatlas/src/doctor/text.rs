//! An examination for a terminal.

use std::io::{self, Write};

use kvatlas_diagnosis::{Finding, Problem};

use super::Examination;
use crate::reading::printable;

const MAX_NAMES: usize = 5;

pub(super) fn write(
    out: &mut impl Write,
    Examination { streams, diagnosis, groups }: &Examination,
) -> io::Result<()> {
    for problem @ Problem { code, severity, fix, examples, workers } in &diagnosis.problems {
        writeln!(out, "{}{} ({severity})", printable(code), subject(problem))?;
        for Finding { worker, since, cause, .. } in examples {
            let whose = worker.as_ref().filter(|_| examples.len() > 1 && workers.len() > 1);
            let whose = whose.map(|name| format!("{name:?}: ")).unwrap_or_default();
            let since = since.as_ref().map(|time| format!("since {time}, ")).unwrap_or_default();
            writeln!(out, "  Cause: {}", format!("{whose}{since}{cause}").replace(char::is_control, " "))?;
        }
        writeln!(out, "  Fix:   {}\n", printable(fix))?;
    }
    for group in groups {
        writeln!(out, "{}", printable(&group.to_string()))?;
    }
    writeln!(out, "Streams examined: {streams}. Findings: {}.", diagnosis.findings.len())
}

fn subject(Problem { workers, .. }: &Problem) -> String {
    let names: Vec<_> = workers.iter().take(MAX_NAMES).map(|name| format!("{name:?}")).collect();
    match workers.len() {
        0 => String::new(),
        1..=MAX_NAMES => format!(" on {}", names.join(", ")),
        count => format!(" on {count} workers, among them {}", names.join(", ")),
    }
}
