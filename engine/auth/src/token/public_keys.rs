//! The file of public keys: PEM, the DER that Pulsar's tool writes, or that DER in Base64.

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use geminga_remote::file;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::asn1::{ObjectIdentifier, UintRef};
use x509_cert::der::oid::db::rfc5912::{
    ID_EC_PUBLIC_KEY, RSA_ENCRYPTION, SECP_256_R_1, SECP_384_R_1,
};
use x509_cert::der::oid::db::rfc8410::ID_ED_25519;
use x509_cert::spki::SubjectPublicKeyInfoOwned as KeyInfo;

use super::key::Key;
use super::{ATTEMPTS_MAX, Curve};
use crate::proof::BASE64;

const NO_KEY: &str = "it holds no public key, in DER or in PEM saved as UTF-8";

pub(super) fn parse(content: &[u8]) -> Result<Vec<Key>> {
    let Ok(text) = file::as_text(content) else {
        return Ok(vec![from_der(content)?]);
    };
    let blocks = pem::parse_many(&text).ok().context("its PEM is damaged")?;
    if blocks.is_empty() {
        let der = BASE64.decode(text.split_whitespace().collect::<String>());
        return Ok(vec![from_der(&der.ok().context(NO_KEY)?)?]);
    }
    ensure!(
        blocks.len() <= ATTEMPTS_MAX,
        "it holds over {ATTEMPTS_MAX} keys; use auth.token_jwks, where each has a name"
    );
    let key = |block: &pem::Pem| match block.tag() {
        "PUBLIC KEY" => from_der(block.contents()),
        "RSA PUBLIC KEY" => rsa(block.contents()),
        "CERTIFICATE" => {
            let certificate = Certificate::from_der(block.contents())
                .ok()
                .context(NO_KEY)?;
            from_info(&certificate.tbs_certificate.subject_public_key_info)
        }
        tag if tag.ends_with("PRIVATE KEY") => {
            bail!("it holds a private key; a server needs only the public one")
        }
        _ => bail!(NO_KEY),
    };
    blocks.iter().map(key).collect()
}

fn from_der(der: &[u8]) -> Result<Key> {
    from_info(&KeyInfo::from_der(der).ok().context(NO_KEY)?)
}

fn from_info(info: &KeyInfo) -> Result<Key> {
    let key = info.subject_public_key.raw_bytes();
    let parameters = info.algorithm.parameters.as_ref();
    let curve = parameters.and_then(|it| it.decode_as::<ObjectIdentifier>().ok());
    match (info.algorithm.oid, curve) {
        (RSA_ENCRYPTION, _) => rsa(key),
        (ID_EC_PUBLIC_KEY, Some(SECP_256_R_1)) => Key::elliptic(Curve::P256, key),
        (ID_EC_PUBLIC_KEY, Some(SECP_384_R_1)) => Key::elliptic(Curve::P384, key),
        (ID_ED_25519, _) => Key::ed25519(key),
        _ => bail!("the key must be RSA, P-256, P-384 or Ed25519"),
    }
}

fn rsa(der: &[u8]) -> Result<Key> {
    match Vec::<UintRef<'_>>::from_der(der).as_deref() {
        Ok([modulus, exponent]) => Key::rsa(modulus.as_bytes(), exponent.as_bytes()),
        _ => bail!(NO_KEY),
    }
}
