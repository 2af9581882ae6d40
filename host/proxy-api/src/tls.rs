//! TLS for both ends of the API, and for the webhook, from PEM files.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
pub use rustls::{ClientConfig, ServerConfig};
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

const MAX_FILE: u64 = 16 << 20;

#[expect(
    deprecated,
    reason = "the provider with post-quantum key exchange is a far larger C library"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn text(path: &Path) -> Result<String> {
    Ok(bartizan_files::text::decode(&bartizan_files::read(path, MAX_FILE)?)?.into_owned())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = || {
        let all = CertificateDer::pem_slice_iter(text(path)?.as_bytes())
            .collect::<Result<Vec<_>, _>>()?;
        ensure!(!all.is_empty(), "it has no certificate in PEM");
        Ok(all)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

/// A server that shows the `chain` of certificates in one file, and has its `key` in another.
pub fn server(chain: &Path, key: &Path) -> Result<Arc<ServerConfig>> {
    let read = || {
        // The parser's message could quote the key.
        let secret = PrivateKeyDer::from_pem_slice(text(key)?.as_bytes()).ok();
        let secret = secret.context("it has no secret key in PEM, or one with a passphrase")?;
        ensure!(
            key.metadata()?.permissions().mode() & 0o006 == 0,
            "it is open to every user; run `chmod 640` on it"
        );
        Ok(secret)
    };
    let secret = read().with_context(|| format!("cannot use {}", key.display()))?;
    let config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates(chain)?, secret);
    let [chain, key] = [chain, key].map(Path::display);
    let config = config.with_context(|| {
        format!("{key} is not a usable key for the first certificate in {chain}")
    })?;
    Ok(Arc::new(config))
}

/// A client that trusts the certificates in the file `roots`, or else those that this host does.
pub fn client(roots: Option<&Path>) -> Result<Arc<ClientConfig>> {
    let pinned = roots.map(certificates).transpose()?;
    let trusted =
        (pinned.clone()).unwrap_or_else(|| rustls_native_certs::load_native_certs().certs);
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(trusted);
    let chains = WebPkiServerVerifier::builder_with_provider(store.into(), provider()).build();
    let verifier = Verifier {
        chains: chains
            .context("there is no certificate to trust; is ca-certificates installed?")?,
        pinned: pinned.unwrap_or_default(),
    };
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(Arc::new(config.with_no_client_auth()))
}

/// Takes a server whose certificate leads to a root, or is itself one that the user has named. What
/// `openssl req -x509` makes is marked as an authority's, which no chain may end in.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    pinned: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.pinned.contains(own) {
            return Ok(ServerCertVerified::assertion());
        }
        self.chains.verify_server_cert(own, others, name, ocsp, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}
