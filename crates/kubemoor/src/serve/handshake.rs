//! The TLS handshake, which asks for a client certificate and never fails because of one.

use std::sync::{Arc, OnceLock};

use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, UnixTime},
    server::{
        Acceptor, NoServerSessionStorage,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::SingleCertAndKey,
};
use tokio::net::TcpStream;
use tokio_rustls::{LazyConfigAcceptor, server::TlsStream};

use super::{certificate::Certificates, protocol::Protocol};

/// The certificate that a caller showed. Who issued it is checked for each request.
#[derive(Clone)]
pub(super) struct ClientCertificate {
    pub(super) leaf: CertificateDer<'static>,
    pub(super) intermediates: Vec<CertificateDer<'static>>,
    /// Whether the caller proved that it holds the certificate's key.
    pub(super) possession: Result<(), Error>,
}

pub(super) struct Tls {
    pub(super) protocol: Protocol,
    pub(super) certificates: Certificates,
    pub(super) asks_for_certificate: bool,
}

impl Tls {
    pub(super) async fn accept(
        &self,
        stream: TcpStream,
    ) -> std::io::Result<(TlsStream<TcpStream>, Option<ClientCertificate>)> {
        // A caller that dials an address sends no name.
        let address = stream.local_addr()?.ip().to_canonical().to_string();
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let certificate =
            (self.certificates).for_host(start.client_hello().server_name().unwrap_or(&address));
        let check = Arc::new(PossessionCheck {
            is_offered: self.asks_for_certificate,
            algorithms: self
                .protocol
                .crypto_provider()
                .signature_verification_algorithms,
            outcome: OnceLock::new(),
        });
        let mut config = (self.protocol.clone())
            .with_client_cert_verifier(check.clone())
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(certificate)));
        // These settings serve one connection, so no session could be resumed.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        let stream = start.into_stream(Arc::new(config)).await?;
        let chain = stream.get_ref().1.peer_certificates();
        let shown = chain.and_then(<[_]>::split_first).zip(check.outcome.get());
        let shown = shown.map(|((leaf, intermediates), possession)| ClientCertificate {
            leaf: leaf.clone(),
            intermediates: intermediates.into(),
            possession: possession.clone(),
        });
        Ok((stream, shown))
    }
}

/// Records whether one connection's signature fits its certificate. It lets the handshake go on
/// either way, since a caller whose certificate is of no use may still have a token.
#[derive(Debug)]
struct PossessionCheck {
    is_offered: bool,
    algorithms: WebPkiSupportedAlgorithms,
    outcome: OnceLock<Result<(), Error>>,
}

impl PossessionCheck {
    fn record(&self, outcome: Result<HandshakeSignatureValid, Error>) -> HandshakeSignatureValid {
        self.outcome.get_or_init(|| outcome.map(drop));
        HandshakeSignatureValid::assertion()
    }
}

impl ClientCertVerifier for PossessionCheck {
    fn offer_client_auth(&self) -> bool {
        self.is_offered
    }

    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _leaf: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(self.record(verify_tls12_signature(
            message,
            leaf,
            signature,
            &self.algorithms,
        )))
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(self.record(verify_tls13_signature(
            message,
            leaf,
            signature,
            &self.algorithms,
        )))
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
