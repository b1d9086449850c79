//! The requests of a simulation, one at a time.

use std::num::NonZeroU32;
use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use kvatlas_capture::{Content, ReadError};
use kvatlas_sim::{Arrival, HotPrefix, Sessions, Workload};

use super::Flags;
use crate::reading::Reader;

/// vLLM's.
const CAPTURE_BLOCK_SIZE: NonZeroU32 = NonZeroU32::new(16).expect("not zero");

/// Gives `visit` each arrival, with the block size that suits its source. Returns the source's name.
pub(super) fn read(
    flags: &Flags,
    mut visit: impl FnMut(Arrival, NonZeroU32) -> Result<()>,
) -> Result<String> {
    let hot =
        (flags.hot_prefix > 0.0).then(|| HotPrefix::new(flags.hot_prefix_tokens as usize, flags.hot_prefix));
    let mut visit = |mut arrival: Arrival, block_size| {
        arrival.time = Duration::from_secs_f64(arrival.time.as_secs_f64() / flags.load);
        if let Some(hot) = &hot {
            hot.apply(&mut arrival);
        }
        visit(arrival, block_size)
    };
    if let Some(workload) = flags.workload {
        for (time, request) in workload.requests(flags.seed) {
            let arrival = Arrival::of_request(&request, Workload::TOKENS_PER_ID, time);
            visit(arrival.map_err(|cause| anyhow!(cause))?, Workload::TOKENS_PER_ID)?;
        }
        return Ok(format!("generated {workload:?}").to_lowercase());
    }
    let (reader, mut latest) = (Reader::of_file_or_folder(&flags.trace.clone().unwrap_or_default())?, None);
    reader.read(|moment, content| {
        let fault = |cause| ReadError::new(&moment.place, cause);
        match content {
            Content::Request(request) => {
                if moment.time < std::mem::replace(&mut latest, moment.time) {
                    Err(fault("`timestamp` is less than the one before; sort the trace by it".into()))?;
                }
                let arrival = Arrival::of_request(&request, flags.tokens_per_id, moment.elapsed);
                visit(arrival.map_err(fault)?, flags.tokens_per_id)?;
            }
            Content::Query(query) => {
                visit(Arrival::of_query(query, flags.output_tokens, moment.elapsed), CAPTURE_BLOCK_SIZE)?;
            }
            Content::Session(_) => {
                Err(fault("it is a session; give --users, as in --users 50,100,150".into()))?
            }
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    })?;
    Ok(reader.name().to_owned())
}

/// With their source's name.
pub(super) fn sessions(flags: &Flags) -> Result<(Sessions, String)> {
    if let Some(workload) = flags.workload {
        return Ok((Sessions::Generated(workload), format!("generated {workload:?}").to_lowercase()));
    }
    let (reader, mut all) =
        (Reader::of_file_or_folder(&flags.trace.clone().unwrap_or_default())?, Vec::new());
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
    Ok((sessions, source))
}
