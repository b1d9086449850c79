//! Where the requests of a simulation come from.

use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use kvatlas_capture::{Content, ReadError};
use kvatlas_sim::{Arrival, Sessions, Setup, Workload};

use super::Flags;
use super::recorded::Recorded;
use crate::reading::Reader;
use crate::table::percent;

pub(super) enum Traffic {
    /// Requests that do not wait for each other.
    Requests(Source),
    Sessions(Sessions),
    Recorded(Box<Recorded>),
}

pub(super) enum Source {
    Generated(Workload),
    Trace(Reader),
}

impl Traffic {
    /// With its source's name.
    pub(super) fn open(flags: &Flags) -> Result<(Self, String)> {
        if let Some(workload) = flags.workload {
            let traffic = match flags.users.is_empty() {
                true => Self::Requests(Source::Generated(workload)),
                false => Self::Sessions(Sessions::Generated(workload)),
            };
            return Ok((traffic, format!("generated {workload:?}").to_lowercase()));
        }
        let reader = Reader::of_file_or_folder(&flags.trace.clone().unwrap_or_default())?;
        let name = reader.name().to_owned();
        if !flags.users.is_empty() {
            return read_sessions(&reader);
        }
        if reader.is_traffic()? {
            ensure!(flags.model.is_none(), "--model is for a capture, and {name} is a trace");
            return Ok((Self::Requests(Source::Trace(reader)), name));
        }
        Ok((Self::Recorded(Recorded::read(&reader, flags)?.into()), name))
    }

    /// Before any flag changes it.
    pub(super) fn setup(&self, flags: &Flags) -> Setup {
        match self {
            Self::Requests(source) => flags.usual_setup(source.tokens_per_id(flags)),
            Self::Sessions(sessions) => flags.usual_setup(sessions.tokens_per_id()),
            Self::Recorded(recorded) => recorded.setup,
        }
    }

    pub(super) fn describe(&self, flags: &Flags, source: &str, requests: Option<u64>) -> String {
        let Some(requests) = requests else {
            let [duration, max_pause] = [flags.duration, flags.max_pause].map(humantime::format_duration);
            let mut text = format!("Users play {source} for {duration}, and pause for at most {max_pause}.");
            if flags.workload.is_none() {
                text += " Subagents are left out, and a session ends before its first prompt of more than 262,144 tokens.";
            }
            return text;
        };
        let mut text = format!("The traffic is {requests} requests from {source}");
        if flags.load != 1.0 {
            text += &format!(", at {} times their rate", flags.load);
        }
        if flags.hot_prefix > 0.0 {
            text += &format!(
                ", with one prefix of {} tokens before {}",
                flags.hot_prefix_tokens,
                percent(flags.hot_prefix)
            );
        }
        if let Self::Recorded(recorded) = self {
            let followers = recorded.script.followers();
            text += &format!(". Of those, {followers} are sent after an earlier answer and its user's pause");
        }
        text + "."
    }
}

impl Source {
    fn tokens_per_id(&self, flags: &Flags) -> NonZeroU32 {
        match self {
            Self::Generated(_) => Workload::TOKENS_PER_ID,
            Self::Trace(_) => flags.tokens_per_id,
        }
    }

    pub(super) fn read(&self, flags: &Flags, mut visit: impl FnMut(Arrival)) -> Result<()> {
        let (hot, tokens_per_id) = (flags.hot_prefix(), self.tokens_per_id(flags));
        let mut take = |request, time: Duration| {
            let mut arrival = Arrival::of_request(&request, tokens_per_id, time)?;
            arrival.time = Duration::from_secs_f64(time.as_secs_f64() / flags.load);
            hot.iter().for_each(|hot| hot.apply(&mut arrival));
            visit(arrival);
            Ok::<_, String>(())
        };
        let reader = match self {
            Self::Trace(reader) => reader,
            Self::Generated(workload) => {
                let mut requests = workload.requests(flags.seed);
                return requests
                    .try_for_each(|(time, request)| take(request, time).map_err(|cause| anyhow!(cause)));
            }
        };
        let mut latest = None;
        reader.read(|moment, content| {
            let fault = |cause: &str| ReadError::new(&moment.place, cause);
            match content {
                Content::Request(_) if moment.time < std::mem::replace(&mut latest, moment.time) => {
                    Err(fault("`timestamp` is less than the one before; sort the trace by it"))?
                }
                Content::Request(request) => take(request, moment.elapsed).map_err(|cause| fault(&cause))?,
                Content::Session(_) => Err(fault("it is a session; give --users, as in --users 50,100,150"))?,
                Content::Cut => {}
                _ => Err(fault("it is not a request, although the first one is"))?,
            }
            Ok(ControlFlow::Continue(()))
        })?;
        ensure!(latest.is_some(), "{} has no request", reader.name());
        Ok(())
    }
}

fn read_sessions(reader: &Reader) -> Result<(Traffic, String)> {
    let mut all = Vec::new();
    reader.read(|moment, content| {
        match content {
            Content::Session(session) => all.push(session),
            Content::Cut => {}
            _ => Err(ReadError::new(
                &moment.place,
                "it is not a session, so it cannot be played with --users",
            ))?,
        }
        Ok(ControlFlow::Continue(()))
    })?;
    let source = format!("{} sessions of {}", all.len(), reader.name());
    let sessions = Sessions::recorded(all)
        .with_context(|| format!("none of the {source} has a request that can be played"))?;
    Ok((Traffic::Sessions(sessions), source))
}
