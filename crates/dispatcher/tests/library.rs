//! The library as a program that embeds it calls it.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use kvatlas_dispatcher::{Config, Dispatcher, Error, Request, State};
use kvatlas_events::BatchWriter;
use kvatlas_sim::BlockPool;
use kvatlas_stream::Publisher;
use serde_json::json;
use tokio::time::{sleep, timeout};

#[tokio::test]
async fn a_prompt_is_scored_and_goes_to_its_holder() {
    let (mut holder, other) =
        (Publisher::on_loopback().await.unwrap(), Publisher::on_loopback().await.unwrap());
    let (tokens, mut events) = ((0..=1024).collect::<Vec<_>>(), BatchWriter::default());
    BlockPool::new(16.try_into().unwrap(), 64, 0).admit(&tokens, &mut events);
    holder.publish(&events.finish(1.0, 0));
    let spec = |engine: &Publisher| {
        let source = engine.source();
        json!({"model": "m", "events": source.events.to_string(), "replay": source.replay.as_ref().unwrap().to_string()})
    };
    let config = json!({"workers": {"holder": spec(&holder)}, "lease_timeout": "1m", "verify": "OFF"});
    let dispatcher = Dispatcher::start(serde_json::from_value(config).unwrap()).await.unwrap();
    dispatcher.register("other", serde_json::from_value(spec(&other)).unwrap()).unwrap();

    let mut request = Request::new("m", &tokens);
    let first_score = async {
        loop {
            match dispatcher.score(request).unwrap().pop() {
                Some(score) => return score,
                None => sleep(Duration::from_millis(2)).await,
            }
        }
    };
    let score = timeout(Duration::from_secs(30), first_score).await.unwrap();
    assert_eq!((&*score.worker, score.cached_tokens, score.state), ("holder", 1024, State::Exact));
    let ticket = dispatcher.dispatch(request).await.unwrap();
    assert_eq!((ticket.worker().worker(), ticket.worker().cached_tokens()), ("holder", 1024));

    request.workers = Some(&["other"]);
    assert_eq!(dispatcher.dispatch(request).await.unwrap().worker().worker(), "other");
    assert!(dispatcher.remove("other"));
    assert!(matches!(dispatcher.dispatch(request).await, Err(Error::Unavailable(_))));
    assert_eq!(dispatcher.score(Request::new("x", &tokens)), Err(Error::UnknownModel("x".into())));
    dispatcher.stop().await.unwrap();
}

#[tokio::test]
async fn a_setting_that_cannot_work_is_named_by_its_field() {
    for (config, words) in [
        (json!({"polcy": "default"}), "unknown field `polcy`"),
        (json!({"policy": "fastest"}), "expected one of `default`"),
        (json!({"load_interval": "0s"}), "`load_interval`: it must be above zero"),
        (json!({"state_dir": "/dev/null/state"}), "`state_dir`: \"/dev/null/state\""),
        (json!({"workers": {"a": {}}}), "`workers`: the worker \"a\""),
    ] {
        let message = match serde_json::from_value::<Config>(config) {
            Ok(config) => Dispatcher::start(config).await.unwrap_err().to_string(),
            Err(error) => error.to_string(),
        };
        assert!(message.contains(words) && !message.contains("--"), "{message}");
    }
}

#[tokio::test]
async fn a_start_that_fails_leaves_its_capture_free() {
    let folder = tempfile::tempdir().unwrap();
    for (workers, starts) in [(json!({"a": {}}), false), (json!({}), true), (json!({}), true)] {
        let config = json!({"record": folder.path().join("capture"), "workers": workers});
        assert_eq!(Dispatcher::start(serde_json::from_value(config).unwrap()).await.is_ok(), starts);
    }
}
