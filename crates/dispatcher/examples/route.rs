//! Scores and routes one prompt: `route CONFIG_JSON MODEL TOKEN_ID...`

use std::error::Error;
use std::time::Duration;

use kvatlas_dispatcher::{Dispatcher, Request};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (Some(config), Some(model)) = (arguments.next(), arguments.next()) else {
        return Err("give a configuration as JSON, a model and the prompt's token ids".into());
    };
    let token_ids = arguments.map(|id| id.parse()).collect::<Result<Vec<_>, _>>()?;

    let dispatcher = Dispatcher::start(serde_json::from_str(&config)?).await?;
    tokio::time::timeout(Duration::from_secs(10), dispatcher.settled()).await?;

    let request = Request::new(&model, &token_ids);
    for score in dispatcher.score(request)? {
        println!("{} has {} tokens ({})", score.worker, score.cached_tokens, score.state.name());
    }
    let mut ticket = dispatcher.dispatch(request).await?;
    println!("the request goes to {}", ticket.worker().worker());
    ticket.first_token();
    drop(ticket);
    Ok(dispatcher.stop().await?)
}
