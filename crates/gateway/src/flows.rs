//! The class and the tenant of a request, as a gateway before kvatlas tells them.

use anyhow::{Context, Result, ensure};
use hyper::header::HeaderName;
use kvatlas_route::FlowKey;

pub(crate) const MAX_TENANT_BYTES: usize = 253;

/// No header is believed unless it is named here, since a client can send any.
#[derive(clap::Args, Default)]
pub(crate) struct FlowSettings {
    /// The header in which a gateway tells a request's priority, as a number or a class. The gateway must overwrite it
    #[arg(long, value_name = "HEADER")]
    priority_header: Option<HeaderName>,

    /// The priority that a name in that header stands for. The higher goes first. Repeatable
    #[arg(long, value_name = "NAME=NUMBER", value_delimiter = ',', value_parser = parse_class)]
    priority_class: Vec<(String, i32)>,

    /// The header in which a gateway tells a request's tenant. The gateway must overwrite it
    #[arg(long, value_name = "HEADER")]
    tenant_header: Option<HeaderName>,
}

impl FlowSettings {
    pub(crate) fn check(&self, has_requests: bool) -> Result<()> {
        ensure!(
            self.priority_class.is_empty() || self.priority_header.is_some(),
            "--priority-class needs --priority-header"
        );
        ensure!(
            has_requests || (self.priority_header.is_none() && self.tenant_header.is_none()),
            "--priority-header and --tenant-header need the queue, and --proxy-listen or --ext-proc-listen"
        );
        for (at, (name, _)) in self.priority_class.iter().enumerate() {
            let is_repeated =
                self.priority_class[..at].iter().any(|(other, _)| other.eq_ignore_ascii_case(name));
            ensure!(!is_repeated, "--priority-class gives {name:?} twice");
        }
        Ok(())
    }

    /// `last_value` gives the last header of a name, since a gateway that appends puts its own behind the client's.
    /// What no header tells stays as it is.
    pub(crate) fn apply<'a>(&self, flow: &mut FlowKey, last_value: impl Fn(&HeaderName) -> Option<&'a [u8]>) {
        // Envoy joins the values of a header with commas.
        let read = |name: &Option<HeaderName>| {
            let value = last_value(name.as_ref()?)?.rsplit(|&byte| byte == b',').next()?.trim_ascii();
            Some(String::from_utf8_lossy(&value[..value.len().min(MAX_TENANT_BYTES)]))
                .filter(|it| !it.is_empty())
        };
        if let Some(text) = read(&self.priority_header) {
            let class = self.priority_class.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
            flow.priority =
                class.map(|&(_, priority)| priority).or(text.parse().ok()).unwrap_or(flow.priority);
        }
        if let Some(tenant) = read(&self.tenant_header) {
            flow.tenant = tenant.into();
        }
    }
}

fn parse_class(text: &str) -> Result<(String, i32)> {
    let class =
        text.split_once('=').and_then(|(name, number)| Some((name.trim(), number.trim().parse().ok()?)));
    let (name, priority) = class
        .filter(|(name, _)| !name.is_empty())
        .context("it must be a name and a whole number, as in batch=-1")?;
    Ok((name.into(), priority))
}
