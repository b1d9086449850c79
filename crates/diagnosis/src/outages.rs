//! Why a worker gets no requests, or its events do not arrive.

use std::collections::BTreeMap;

use kvatlas_dispatcher::outage::OutageKind;
use kvatlas_dispatcher::worker::Origin;
use kvatlas_engines::discovery::DiscoveryFault;
use kvatlas_fleet::{ErrorKind, State};
use kvatlas_route::{Contact, Health};

use crate::Severity::{Advice, Degraded, Outage};
use crate::{Finding, WorkerRow};

const TURN_EVENTS_ON: &str = r#"start the engine with --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}' (SGLang: without the first key)"#;
const BIND_OR_LISTEN: &str = r#"set "endpoint":"tcp://*:PORT" in --kv-events-config, since an engine dials any other address; or let it dial kvatlas with --events-listen"#;
const BRING_BACK: &str =
    "read the engine's log, and start it again; remove the worker if it is gone for good";

impl WorkerRow {
    /// While a worker has one of these, whatever else is wrong with it follows from that or can wait.
    pub(crate) fn outage(&self) -> Option<Finding> {
        let closed_since = self.disconnected_since.filter(|_| self.state == State::Down);
        let Some(outage) = self.outage.as_ref().filter(|_| self.contact == Contact::Failing) else {
            // The events show a dead engine before the next health check does.
            let is_dead =
                self.state == State::Down && self.discovery_fault == Some(DiscoveryFault::RequestFailed);
            let cause = format!("its event socket has closed, and its URL fails: {}", self.error.as_ref()?);
            return is_dead.then(|| Outage.finding("down", cause, BRING_BACK).since(closed_since));
        };
        let cause = &outage.cause;
        let finding = match outage.kind {
            OutageKind::NoAnswer if self.state == State::Down => {
                Outage.finding("down", format!("its event socket has closed, and {cause}"), BRING_BACK)
            }
            OutageKind::NoAnswer => Outage.finding("down", cause, BRING_BACK),
            OutageKind::Refusing => Outage.finding(
                "unhealthy",
                cause,
                "read the engine's log; it gets requests again once /health answers 200",
            ),
            OutageKind::Asleep => {
                Outage.finding("asleep", "the engine is asleep", "POST /wake_up to the engine")
            }
        };
        Some(finding.since(closed_since.into_iter().chain([outage.since]).min()))
    }

    pub(crate) fn failing_requests(&self) -> Option<Finding> {
        let (since, is_ejected) = self.failing_since?;
        let cause = "it passes its health checks, but its requests failed and none has succeeded since";
        let (code, fix) = match is_ejected {
            true => (
                "ejected",
                "read the engine's log; it gets a request now and then, and all its traffic once one succeeds",
            ),
            false => (
                "requests_fail",
                "read the engine's log; it keeps its traffic, since too few other workers are well",
            ),
        };
        Some(Outage.finding(code, cause, fix).since(Some(since)))
    }

    /// An operator has taken it out of service, or its pod has yet to start. A pod that has served and is down is an outage.
    pub(crate) fn is_meant_to_be_out(&self) -> bool {
        self.registration.cordoned && (self.origin != Origin::Kubernetes || self.contact == Contact::Never)
    }

    pub(crate) fn cordon(&self) -> Option<Finding> {
        let cause = "it gets no requests, since it is cordoned, or its pod is not ready or is leaving";
        let fix = "nothing, if that is meant; otherwise clear `cordoned`, or see why the pod is not ready";
        self.registration.cordoned.then(|| Advice.finding("cordoned", cause, fix))
    }

    /// Its events may flow all the same.
    pub(crate) fn unanswered_url(&self) -> Option<Finding> {
        let outage = self.outage.as_ref().filter(|_| self.discovery_fault.is_none())?;
        let severity = if self.state.is_connected() { Degraded } else { Outage };
        let fix = "check the worker's `url`; until it answers, other workers are preferred";
        Some(severity.finding("url_unanswered", &outage.cause, fix).since(Some(outage.since)))
    }

    pub(crate) fn link(&self) -> Option<Finding> {
        let error = self.error.as_ref()?;
        // One that answers over HTTP still gets requests, by affinity and load.
        let severity =
            if self.contact == Contact::Answering || self.state.is_connected() { Degraded } else { Outage };
        Some(match (self.state, self.discovery_fault) {
            (_, Some(DiscoveryFault::EventsOff)) => {
                Degraded.finding("events_off", "the engine publishes no KV events", TURN_EVENTS_ON)
            }
            (_, Some(_)) => {
                let severity = if self.model.is_none() { Outage } else { severity };
                severity.finding(
                    "discovery_failed",
                    error,
                    "check the worker's `url`, or give its `events` and `model`",
                )
            }
            (State::Connecting, _) if self.error_kind == ErrorKind::Refused => {
                let cause =
                    format!("{error}; if the engine is running and has events on, both sides are dialling");
                severity.finding("nobody_bound", cause, BIND_OR_LISTEN)
            }
            (State::Connecting | State::Down, _) => {
                let fix = "check that the engine is running and that its event port is open";
                severity.finding("unreachable", error, fix).since(self.disconnected_since)
            }
            _ => return None,
        })
    }
}

/// For each model whose requests all fail.
pub(crate) fn of_models(rows: &[WorkerRow]) -> impl Iterator<Item = Finding> {
    let mut is_served = BTreeMap::<&str, bool>::new();
    for (model, row) in rows.iter().filter_map(|row| Some((row.model.as_deref()?, row))) {
        *is_served.entry(model).or_default() |= row.health != Health::Unhealthy;
    }
    is_served.into_iter().filter(|(_, is_served)| !is_served).map(|(model, _)| {
        let cause = format!("no worker of the model {model:?} is healthy, so its requests get 503");
        Outage.finding("no_healthy_worker", cause, "bring a worker back, or add one that is not cordoned")
    })
}
