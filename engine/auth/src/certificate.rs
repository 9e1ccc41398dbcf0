//! The role in a client's certificate. TLS has checked its chain, and that the client holds its key.

use x509_cert::Certificate;
use x509_cert::der::asn1::{Any, BmpString};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Tag, Tagged};

use crate::{Identity, Refusal};

pub(crate) fn identify(der: &[u8], now_ms: u64) -> Result<Identity, Refusal> {
    let certificate = Certificate::from_der(der).map_err(|_| Refusal::NoCommonName)?;
    let content = certificate.tbs_certificate;
    // The second that it names is its last. A connection may outlast it.
    let expires_ms = (content.validity.not_after.to_unix_duration().as_secs() + 1) * 1000;
    if expires_ms <= now_ms {
        return Err(Refusal::CertificateExpired);
    }
    // Of several, Pulsar takes the last too: it is the most specific.
    let mut parts = content.subject.0.iter().flat_map(|level| level.0.iter());
    let name = parts.rfind(|part| part.oid == COMMON_NAME);
    Ok(Identity {
        role: (name.and_then(|part| text(&part.value))).ok_or(Refusal::NoCommonName)?,
        expires_ms: Some(expires_ms),
    })
}

fn text(value: &Any) -> Option<String> {
    match value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::TeletexString => {
            String::from_utf8(value.value().to_vec()).ok()
        }
        Tag::BmpString => Some(BmpString::from_ucs2(value.value()).ok()?.to_string()),
        _ => None,
    }
}
