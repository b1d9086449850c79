//! A capture or trace as the commands read it: on one clock, with progress and warnings.

use std::cell::Cell;
use std::io::{IsTerminal, Write, stderr};
use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use kvatlas_capture::{Content, Input, Item, Place, Reading};
use kvatlas_events::peek_timestamp;

/// Keeps sums of times far from overflowing.
const MAX_ELAPSED: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(crate) struct Moment {
    pub(crate) place: Place,
    /// As recorded, in seconds.
    pub(crate) time: Option<f64>,
    /// From the start, without the pauses between recordings. It never goes back.
    pub(crate) elapsed: Duration,
}

pub(crate) struct Reader {
    input: Input,
    has_warned: Cell<bool>,
}

impl Reader {
    pub(crate) fn once(path: &Path) -> Result<Self> {
        Ok(Self { input: Input::open(path)?, has_warned: Cell::new(false) })
    }

    /// It can be read again.
    pub(crate) fn of_file_or_folder(path: &Path) -> Result<Self> {
        let mut input = if path.is_dir() { Input::open_folder(path) } else { Input::open(path) }?;
        input.make_repeatable()?;
        Ok(Self { input, has_warned: Cell::new(false) })
    }

    pub(crate) fn repeatable(path: &Path) -> Result<Self> {
        let mut reader = Self::once(path)?;
        reader.input.make_repeatable()?;
        Ok(reader)
    }

    pub(crate) fn name(&self) -> &str {
        self.input.name()
    }

    /// Whether it begins with requests or sessions, as opposed to what engines or a service recorded.
    pub(crate) fn is_traffic(&self) -> Result<bool> {
        let mut is_traffic = true;
        self.input.read(|item, _| {
            is_traffic = matches!(item.content, Content::Request(_) | Content::Session(_) | Content::Cut);
            anyhow::Ok(ControlFlow::Break(()))
        })?;
        Ok(is_traffic)
    }

    pub(crate) fn read(
        &self,
        mut visit: impl FnMut(&Moment, Content) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (mut clock, mut progress, mut is_empty) = (Clock::default(), Progress::new(), true);
        let warns = !self.has_warned.replace(true);
        self.input.read(|Item { place, time, content }, reading| {
            is_empty = false;
            progress.show(self.name(), reading);
            let mut time = time;
            match &content {
                Content::Cut if warns => {
                    progress.clear();
                    warn(format!(
                        "{} breaks off at {}; what is before that was read",
                        place.file,
                        place.within()
                    ));
                }
                Content::Run(_) => clock.last = None,
                Content::Message(frames) => time = time.or_else(|| peek_timestamp(frames.last()?).ok()),
                _ => {}
            }
            let time = time.filter(|time| time.is_finite());
            visit(&Moment { place, time, elapsed: clock.advance(time) }, content)
        })?;
        ensure!(!is_empty, "{} is empty", self.name());
        Ok(())
    }
}

pub(crate) fn warn(text: impl AsRef<str>) {
    writeln!(stderr(), "warning: {}", printable(text.as_ref())).unwrap_or_default();
}

/// Names come from files, and must not drive the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

#[derive(Default)]
struct Clock {
    last: Option<f64>,
    elapsed: Duration,
}

impl Clock {
    fn advance(&mut self, time: Option<f64>) -> Duration {
        if let Some(time) = time {
            let last = self.last.get_or_insert(time);
            let step = (time - *last).clamp(0.0, MAX_ELAPSED.as_secs_f64());
            *last = last.max(time);
            self.elapsed = (self.elapsed + Duration::from_secs_f64(step)).min(MAX_ELAPSED);
        }
        self.elapsed
    }
}

/// One line that is rewritten on a terminal, and a line now and then elsewhere.
struct Progress {
    is_terminal: bool,
    is_shown: bool,
    last: Instant,
}

impl Progress {
    fn new() -> Self {
        Self { is_terminal: stderr().is_terminal(), is_shown: false, last: Instant::now() }
    }

    fn show(&mut self, name: &str, Reading { done, total }: Reading) {
        if self.last.elapsed() < Duration::from_millis(if self.is_terminal { 200 } else { 5000 }) {
            return;
        }
        let share = total.map(|total| format!(" ({}%)", (done * 100 / total.max(1)).min(100)));
        let (name, end) = (printable(name), if self.is_terminal { "\x1b[K\r" } else { "\n" });
        write!(stderr(), "{name}: read {}{}{end}", ByteSize(done), share.unwrap_or_default())
            .unwrap_or_default();
        (self.last, self.is_shown) = (Instant::now(), self.is_terminal);
    }

    fn clear(&mut self) {
        if std::mem::take(&mut self.is_shown) {
            write!(stderr(), "\x1b[K").unwrap_or_default();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
