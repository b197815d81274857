//! The way to an OTLP collector, as the standard variables say.
//!
//! The library reads endpoints, headers and compression itself. It knows none of the variables for
//! certificates, and its own HTTP client follows redirects.

use std::{env, fs, time::Duration};

use opentelemetry_otlp::{MetricExporter, SpanExporter, WithHttpConfig, WithTonicConfig};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use crate::web::root_cause;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// What is exported.
#[derive(Clone, Copy)]
pub(crate) enum Signal {
    Traces,
    Metrics,
}

enum Transport {
    Http(reqwest::Client),
    Grpc(Option<ClientTlsConfig>),
}

/// PEM files.
struct Certificates {
    /// In place of the system's.
    authority: Option<Vec<u8>>,
    client: Option<ClientCertificate>,
}

struct ClientCertificate {
    chain: Vec<u8>,
    key: Vec<u8>,
}

pub(crate) fn span_exporter() -> Result<SpanExporter, String> {
    let builder = SpanExporter::builder();
    let built = match Signal::Traces.transport()? {
        Transport::Http(client) => builder.with_http().with_http_client(client).build(),
        Transport::Grpc(Some(tls)) => builder.with_tonic().with_tls_config(tls).build(),
        Transport::Grpc(None) => builder.with_tonic().build(),
    };
    built.map_err(|error| Signal::Traces.unusable(error))
}

pub(crate) fn metric_exporter() -> Result<MetricExporter, String> {
    let builder = MetricExporter::builder();
    let built = match Signal::Metrics.transport()? {
        Transport::Http(client) => builder.with_http().with_http_client(client).build(),
        Transport::Grpc(Some(tls)) => builder.with_tonic().with_tls_config(tls).build(),
        Transport::Grpc(None) => builder.with_tonic().build(),
    };
    built.map_err(|error| Signal::Metrics.unusable(error))
}

/// A variable whose values are words, in lower case.
pub(crate) fn setting(name: &str) -> Option<String> {
    variable(name).map(|value| value.to_lowercase())
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Signal {
    pub fn is_configured(self) -> bool {
        let exporter = setting(&format!("OTEL_{}_EXPORTER", self.word()));
        self.option("ENDPOINT").is_some()
            && setting("OTEL_SDK_DISABLED").is_none_or(|value| value != "true")
            && exporter.is_none_or(|value| value != "none")
    }

    fn word(self) -> &'static str {
        match self {
            Self::Traces => "TRACES",
            Self::Metrics => "METRICS",
        }
    }

    /// The variable for this signal, or else that for all.
    fn option(self, name: &str) -> Option<String> {
        variable(&format!("OTEL_EXPORTER_OTLP_{}_{name}", self.word()))
            .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
    }

    fn says(self, name: &str, word: &str) -> bool {
        self.option(name)
            .is_some_and(|value| value.eq_ignore_ascii_case(word))
    }

    fn unusable(self, cause: impl std::fmt::Display) -> String {
        let what = self.word().to_lowercase();
        format!("cannot export {what}: {cause}; check the OTEL_EXPORTER_OTLP_* variables")
    }

    fn transport(self) -> Result<Transport, String> {
        let is_grpc = self.says("PROTOCOL", "grpc");
        let endpoint = self.option("ENDPOINT").map(|url| url.to_lowercase());
        let is_secure = match endpoint.as_ref().and_then(|url| url.split_once("://")) {
            Some((scheme, _)) => scheme == "https",
            None => !self.says("INSECURE", "true"),
        };
        let certificates = is_secure.then(|| self.certificates()).transpose()?;
        if is_grpc {
            return Ok(Transport::Grpc(certificates.map(Certificates::for_grpc)));
        }
        let client = self.http_client(certificates);
        client
            .map(Transport::Http)
            .map_err(|error| self.unusable(root_cause(&error)))
    }

    fn certificates(self) -> Result<Certificates, String> {
        let read = |name: &str| {
            let Some(path) = self.option(name) else {
                return Ok(None);
            };
            match fs::read(&path) {
                Ok(pem) if String::from_utf8_lossy(&pem).contains("-----BEGIN") => Ok(Some(pem)),
                Ok(_) => Err(self.unusable(format!("{path} is not a PEM file"))),
                Err(error) => Err(self.unusable(format!("cannot read {path}: {error}"))),
            }
        };
        let client = match (read("CLIENT_CERTIFICATE")?, read("CLIENT_KEY")?) {
            (Some(chain), Some(key)) => Some(ClientCertificate { chain, key }),
            (None, None) => None,
            _ => return Err(self.unusable("a client's certificate and its key go together")),
        };
        Ok(Certificates {
            authority: read("CERTIFICATE")?,
            client,
        })
    }

    fn http_client(self, certificates: Option<Certificates>) -> reqwest::Result<reqwest::Client> {
        let timeout = self.option("TIMEOUT").and_then(|text| text.parse().ok());
        // A redirect would take the collector's key, and what users wrote, somewhere else.
        let mut builder = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(timeout.map_or(DEFAULT_TIMEOUT, Duration::from_millis));
        let Some(Certificates { authority, client }) = certificates else {
            return builder.tls_certs_only([]).build();
        };
        if let Some(pem) = authority {
            builder = builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
        }
        if let Some(ClientCertificate { chain, key }) = client {
            builder = builder.identity(reqwest::Identity::from_pem(&[chain, key].join(&b'\n'))?);
        }
        builder.build()
    }
}

impl Certificates {
    fn for_grpc(self) -> ClientTlsConfig {
        let tls = match self.authority {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        match self.client {
            Some(ClientCertificate { chain, key }) => tls.identity(Identity::from_pem(chain, key)),
            None => tls,
        }
    }
}
