//! Learning how a node whose first rank is not 0 numbers its ranks in requests. No route tells it.

use std::time::Duration;

use kvatlas_engines::{EngineApi, Identity};
use kvatlas_route::Contact;
use tokio::time::sleep;
use tracing::warn;

use crate::worker::{Numbering, Worker};

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// Each try is a request that the engine computes.
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

/// Runs until it is dropped.
pub(super) async fn follow(worker: &Worker, engine: EngineApi<'_>) {
    let mut pause = LOOK_INTERVAL;
    loop {
        sleep(pause).await;
        worker.await_several_ranks().await;
        let Some(highest) =
            worker.rank_of_unknown_numbering().filter(|_| worker.contact() == Contact::Answering)
        else {
            pause = LOOK_INTERVAL;
            continue;
        };
        // Only one of the two numberings has the node's highest rank.
        let takes = |rank| Identity::takes_rank(engine, highest.model(), rank);
        let numbering = match takes(highest.rank()).await {
            Some(true) => Some(Numbering::AsInEvents),
            Some(false) if takes(0).await == Some(true) => Some(Numbering::FromZero),
            _ => None,
        };
        if numbering.is_none() && pause == LOOK_INTERVAL {
            warn!(
                worker = worker.name,
                "cannot learn how it numbers its ranks, so it chooses them itself; it may need --engine-key"
            );
        }
        worker.note_numbering(numbering);
        pause = if numbering.is_some() { LOOK_INTERVAL } else { LONGEST_PAUSE.min(pause * 2) };
    }
}
