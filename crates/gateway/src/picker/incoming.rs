//! A gateway's messages about one request, whose end must be noticed while the request is queued.

use std::collections::VecDeque;

use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingRequest;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request;
use tonic::{Status, Streaming};

pub(super) struct Incoming {
    stream: Streaming<ProcessingRequest>,
    read_ahead: VecDeque<ProcessingRequest>,
}

impl Incoming {
    pub(super) fn new(stream: Streaming<ProcessingRequest>) -> Self {
        Self { stream, read_ahead: VecDeque::new() }
    }

    pub(super) async fn message(&mut self) -> Result<Option<ProcessingRequest>, Status> {
        match self.read_ahead.pop_front() {
            Some(message) => Ok(Some(message)),
            None => self.stream.message().await,
        }
    }

    /// Ready once the gateway has closed its side. Only trailers can follow a whole body, so it reads no further than that.
    pub(super) async fn ended(&mut self) {
        while self.read_ahead.is_empty() || self.has_only_trailers() {
            let Ok(Some(message)) = self.stream.message().await else { return };
            self.read_ahead.push_back(message);
        }
        std::future::pending().await
    }

    fn has_only_trailers(&self) -> bool {
        self.read_ahead.len() == 1 && matches!(self.read_ahead[0].request, Some(Request::RequestTrailers(_)))
    }
}
