//! The OpenTelemetry spans of a request. While tracing is off, each is an empty pointer.
//!
//! No attribute may hold a prompt or an answer, nor an engine's words about one.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use opentelemetry::global::{self, BoxedTracer};
use opentelemetry::propagation::Extractor;
use opentelemetry::trace::{SpanBuilder, SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue};
use reqwest::header::HeaderMap;

pub const TRACEPARENT: &str = "traceparent";
pub const TRACESTATE: &str = "tracestate";

static TRACER: OnceLock<BoxedTracer> = OnceLock::new();

/// From now on spans go to the process's global provider.
pub fn turn_on() {
    TRACER.get_or_init(|| global::tracer("kvatlas"));
}

/// A span that others can be the children of.
#[derive(Clone, Default)]
pub struct Parent(Option<Arc<Context>>);

/// It ends when it is dropped.
#[derive(Default)]
pub struct Span(Parent);

struct Headers<'a>(&'a HeaderMap);

impl Extractor for Headers<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}

impl Parent {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn child(&self, name: &'static str) -> Span {
        self.begin(|| SpanBuilder::from_name(name))
    }

    /// For work of which only its end shows whether it is worth a span.
    pub(crate) fn child_since(&self, name: &'static str, began: SystemTime) -> Span {
        self.begin(|| SpanBuilder::from_name(name).with_start_time(began))
    }

    pub(crate) fn call(&self, name: String) -> Span {
        self.begin(|| SpanBuilder::from_name(name).with_kind(SpanKind::Client))
    }

    #[inline]
    fn begin(&self, describe: impl FnOnce() -> SpanBuilder) -> Span {
        self.0.as_ref().map_or_else(Span::default, |parent| Span::under(parent, describe()))
    }
}

impl Span {
    /// It continues the trace that the headers name, or else begins one.
    #[inline]
    pub fn of_request(headers: &HeaderMap, name: impl FnOnce() -> Cow<'static, str>) -> Self {
        if TRACER.get().is_none() {
            return Self::default();
        }
        let caller =
            global::get_text_map_propagator(|it| it.extract_with_context(&Context::new(), &Headers(headers)));
        Self::under(&caller, SpanBuilder::from_name(name()).with_kind(SpanKind::Server))
    }

    #[cold]
    fn under(parent: &Context, builder: SpanBuilder) -> Self {
        Self(Parent(
            TRACER.get().map(|tracer| parent.with_span(tracer.build_with_context(builder, parent)).into()),
        ))
    }

    pub fn as_parent(&self) -> &Parent {
        &self.0
    }

    /// Those that are `None` are left out.
    #[inline]
    pub fn record<const N: usize>(&self, attributes: impl FnOnce() -> [Option<KeyValue>; N]) {
        if let Some(span) = self.0.0.as_ref().map(|it| it.span()).filter(|it| it.is_recording()) {
            span.set_attributes(attributes().into_iter().flatten());
        }
    }

    pub fn fail(&self, kind: &'static str) {
        if let Some(span) = self.0.0.as_ref().map(|it| it.span()) {
            span.set_attribute(KeyValue::new("error.type", kind));
            span.set_status(Status::error(kind));
        }
    }

    /// The header that makes it the parent of the callee's spans.
    #[inline]
    pub fn traceparent(&self) -> Option<String> {
        let context = self.0.0.as_ref()?;
        let mut headers = HashMap::new();
        global::get_text_map_propagator(|it| it.inject_context(context, &mut headers));
        headers.remove(TRACEPARENT)
    }
}

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        // Its children may still hold its context.
        self.0.0.iter().for_each(|it| it.span().end());
    }
}

pub fn text(key: &'static str, value: impl Into<String>) -> Option<KeyValue> {
    Some(KeyValue::new(key, value.into()))
}

pub fn count(key: &'static str, value: impl TryInto<i64>) -> Option<KeyValue> {
    Some(KeyValue::new(key, value.try_into().ok()?))
}
