//! The library beside a simulated OpenAI server.

use kvatlas_dispatcher::{Dispatcher, Request};
use serde_json::json;

use crate::llm::{Llm, tokenizer};
use crate::proxied::chat;

#[tokio::test]
async fn a_chat_gets_the_engines_ids_and_its_workers_url() {
    let (server, folder, request) =
        (Llm::start("w", &Default::default()), tokenizer::folder(), chat(json!({})));
    let config = json!({"workers": {"w": server.spec()}, "tokenizers": {"m": folder.path()}, "tokenize_timeout": "20s"});
    let dispatcher = Dispatcher::start(serde_json::from_value(config).unwrap()).await.unwrap();
    let ids = dispatcher.tokenize_chat("m", request.to_string().into()).await.unwrap();
    assert_eq!(ids, tokenizer::prompt_of(&request));
    let ticket = dispatcher.dispatch(Request::new("m", &ids)).await.unwrap();
    assert_eq!((ticket.worker().url(), ticket.worker().rank()), (Some(&*server.url), None));
    assert!(ticket.prefill_worker().is_none());
}
