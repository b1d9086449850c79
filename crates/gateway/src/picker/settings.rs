//! What the picker is told.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use kvatlas_dispatcher::flags;

use super::messages::BodyMode;

#[derive(clap::Args)]
pub(crate) struct PickerSettings {
    /// Serve Envoy's ext_proc protocol here, as an Endpoint Picker
    #[arg(long, value_name = "ADDR", value_parser = flags::address)]
    pub(crate) ext_proc_listen: Option<SocketAddr>,

    /// How many fallback endpoints the gateway is given. Plain Envoy takes none
    #[arg(long, value_name = "COUNT", default_value = "0")]
    pub(super) ext_proc_fallbacks: u8,

    /// How the gateway sends request bodies, if it does not say so itself
    #[arg(long, value_name = "MODE", default_value = "full-duplex", value_parser = flags::choice::<BodyMode>())]
    pub(super) ext_proc_request_body: BodyMode,

    /// How the gateway sends response bodies, if it does not say so itself
    #[arg(long, value_name = "MODE", default_value = "full-duplex", value_parser = flags::choice::<BodyMode>())]
    pub(super) ext_proc_response_body: BodyMode,

    /// A PEM certificate chain, with which the picker speaks only TLS
    #[arg(long, value_name = "FILE")]
    pub(crate) ext_proc_cert: Option<PathBuf>,

    /// The PEM key of the picker's certificate
    #[arg(long, value_name = "FILE")]
    pub(crate) ext_proc_key: Option<PathBuf>,
}

impl PickerSettings {
    pub(crate) fn check(&self) -> Result<()> {
        let has_certificate = self.ext_proc_cert.is_some();
        ensure!(
            self.ext_proc_listen.is_some() || (!has_certificate && self.ext_proc_fallbacks == 0),
            "--ext-proc-cert and --ext-proc-fallbacks need --ext-proc-listen"
        );
        Ok(())
    }
}
