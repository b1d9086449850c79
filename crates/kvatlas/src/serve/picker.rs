//! The Endpoint Picker's settings.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use kvatlas_gateway::{BodyMode, PickerSettings};

#[derive(Debug, clap::Args)]
pub(super) struct PickerFlags {
    /// Serve Envoy's ext_proc protocol here, as an Endpoint Picker
    #[arg(long, value_name = "ADDR", value_parser = crate::values::address)]
    ext_proc_listen: Option<SocketAddr>,

    /// How many fallback endpoints the gateway is given. Plain Envoy takes none
    #[arg(long, value_name = "COUNT", default_value = "0")]
    ext_proc_fallbacks: u8,

    /// How the gateway sends request bodies, if it does not say so itself
    #[arg(long, value_name = "MODE", default_value = "full-duplex", value_parser = crate::values::choice::<BodyMode>())]
    ext_proc_request_body: BodyMode,

    /// How the gateway sends response bodies, if it does not say so itself
    #[arg(long, value_name = "MODE", default_value = "full-duplex", value_parser = crate::values::choice::<BodyMode>())]
    ext_proc_response_body: BodyMode,

    /// A PEM certificate chain, with which the picker speaks TLS
    #[arg(long, value_name = "FILE")]
    ext_proc_cert: Option<PathBuf>,

    /// The PEM key of the picker's certificate
    #[arg(long, value_name = "FILE")]
    ext_proc_key: Option<PathBuf>,
}

impl PickerFlags {
    pub(super) fn into_settings(self) -> Result<Option<PickerSettings>> {
        ensure!(
            self.ext_proc_cert.is_some() == self.ext_proc_key.is_some(),
            "--ext-proc-cert and --ext-proc-key go together"
        );
        let tls = self.ext_proc_cert.zip(self.ext_proc_key);
        ensure!(
            self.ext_proc_listen.is_some() || (tls.is_none() && self.ext_proc_fallbacks == 0),
            "--ext-proc-cert and --ext-proc-fallbacks need --ext-proc-listen"
        );
        Ok(self.ext_proc_listen.map(|listen| PickerSettings {
            listen,
            fallbacks: self.ext_proc_fallbacks.into(),
            body_modes: (self.ext_proc_request_body, self.ext_proc_response_body),
            tls,
        }))
    }
}
