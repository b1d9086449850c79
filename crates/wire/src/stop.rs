//! Stop strings, matched across chunks and workers.

/// Holds back the text that may be the start of one.
#[derive(Default)]
pub(crate) struct StopFilter {
    held: String,
}

pub(crate) struct Stops {
    pub(crate) strings: Vec<String>,
    pub(crate) are_included: bool,
}

impl StopFilter {
    /// Returns the text that is now safe, and the stop that ended it. As in vLLM, the one that ends first wins.
    pub(crate) fn push<'a>(
        &mut self,
        text: &str,
        stops: &'a Stops,
        may_stop: bool,
    ) -> (String, Option<&'a str>) {
        let mut text = std::mem::take(&mut self.held) + text;
        let found =
            stops.strings.iter().filter(|_| may_stop).filter_map(|stop| Some((text.find(stop)?, stop)));
        if let Some((at, stop)) = found.min_by_key(|(at, stop)| at + stop.len()) {
            text.truncate(if stops.are_included { at + stop.len() } else { at });
            return (text, Some(stop));
        }
        let begun =
            |stop: &String| stop.char_indices().map(|(at, _)| at).rfind(|&at| text.ends_with(&stop[..at]));
        self.held = text.split_off(text.len() - stops.strings.iter().filter_map(begun).max().unwrap_or(0));
        (text, None)
    }

    pub(crate) fn holds_text(&self) -> bool {
        !self.held.is_empty()
    }

    pub(crate) fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
