//! TLS on a listener, for gRPC and HTTP/1.1 alike.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{Stream, StreamExt, future::ready};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
    server::TlsStream,
};
use tonic::transport::Certificate;

/// Certificates are renewed in place, and long before they run out.
const RELOAD_AFTER: Duration = Duration::from_secs(60);

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKES_AT_ONCE: usize = 4096;

/// Every error is one line that names the file.
pub struct Tls {
    chain: PathBuf,
    key: PathBuf,
    acceptor: TlsAcceptor,
    loaded: Instant,
}

impl Tls {
    /// Reads a certificate chain and its key from PEM files. The error names the cause.
    pub fn load(chain: PathBuf, key: PathBuf) -> Result<Self, String> {
        Ok(Self {
            acceptor: acceptor(&chain, &key)?,
            chain,
            key,
            loaded: Instant::now(),
        })
    }

    /// Reads a certificate authority from a PEM file. The error names the cause.
    pub fn read_authority(path: &Path) -> Result<Certificate, String> {
        certificates(path)?;
        std::fs::read(path)
            .map(Certificate::from_pem)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))
    }

    /// A connection whose handshake fails or stalls is dropped without holding up the others.
    pub(crate) fn secure(
        mut self,
        connections: impl Stream<Item = io::Result<TcpStream>>,
    ) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> {
        let handshakes = connections.map(move |connection| {
            let acceptor = self.current();
            async move {
                match connection {
                    Ok(connection) => timeout(HANDSHAKE_TIMEOUT, acceptor.accept(connection))
                        .await
                        .ok()?
                        .ok()
                        .map(Ok),
                    Err(error) => Some(Err(error)),
                }
            }
        });
        handshakes
            .buffer_unordered(HANDSHAKES_AT_ONCE)
            .filter_map(ready)
    }

    fn current(&mut self) -> TlsAcceptor {
        if self.loaded.elapsed() > RELOAD_AFTER {
            self.loaded = Instant::now();
            match acceptor(&self.chain, &self.key) {
                Ok(renewed) => self.acceptor = renewed,
                Err(cause) => tracing::warn!("keeping the certificate in use: {cause}"),
            }
        }
        self.acceptor.clone()
    }
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let read: Result<Vec<_>, _> = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    let found = read.map_err(|error| {
        format!(
            "cannot read the certificates in {}: {error}",
            path.display()
        )
    })?;
    Some(found)
        .filter(|found| !found.is_empty())
        .ok_or_else(|| format!("{} holds no certificate; give a PEM file", path.display()))
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor, String> {
    let certificates = certificates(chain)?;
    let private = PrivateKeyDer::from_pem_file(key)
        .map_err(|_| format!("cannot read a PEM private key from {}", key.display()))?;
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions();
    let config = builder.and_then(|builder| {
        builder
            .with_no_client_auth()
            .with_single_cert(certificates, private)
    });
    let mut config = config.map_err(|error| {
        format!(
            "cannot use {} with {}: {error}",
            key.display(),
            chain.display()
        )
    })?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
