//! Sprig's `buildCustomCert`, which decodes a certificate and a private key, and checks that each can be read.

use std::rc::Rc;

use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, RsaKeyPair};
use data_encoding::BASE64;

use super::call::Parameter::Text;
use super::call::{Call, Function, fixed};
use super::encodings;
use crate::Result;
use crate::value::{Struct, Value};

pub const FUNCTIONS: &[Function] = &[fixed("buildCustomCert", &[Text, Text], build)];

/// Reading a key takes arithmetic on large numbers.
const STEPS_PER_KEY: usize = 50_000;

fn build(call: &Call) -> Result<Value> {
    let (certificate, key) = (call.bytes(0)?, call.bytes(1)?);
    // The parsers make a value for every few bytes.
    call.budget.spend(STEPS_PER_KEY + certificate.len() + key.len())?;
    let (certificate, key) = (encodings::decode(certificate, &BASE64)?, encodings::decode(key, &BASE64)?);
    if !pem::parse(&certificate).is_ok_and(|block| is_certificate(block.contents())) {
        return Err("the certificate cannot be read".into());
    }
    if !pem::parse(&key).is_ok_and(|block| is_key(block.tag(), block.contents())) {
        return Err("the private key cannot be read".into());
    }
    Ok(Value::Struct(Rc::new(Struct::Certificate { certificate: certificate.into(), key: key.into() })))
}

fn is_certificate(der: &[u8]) -> bool {
    x509_parser::parse_x509_certificate(der).is_ok_and(|(rest, _)| rest.is_empty())
}

fn is_key(label: &str, der: &[u8]) -> bool {
    let mut curves = [
        &signature::ECDSA_P256_SHA256_ASN1_SIGNING,
        &signature::ECDSA_P384_SHA384_ASN1_SIGNING,
        &signature::ECDSA_P521_SHA512_ASN1_SIGNING,
    ]
    .into_iter();
    match label {
        "RSA PRIVATE KEY" => RsaKeyPair::from_der(der).is_ok(),
        "EC PRIVATE KEY" => curves.any(|curve| {
            // `from_private_key_der` also takes PKCS #8, which Go refuses under this label.
            EcdsaKeyPair::from_private_key_der(curve, der).is_ok()
                && EcdsaKeyPair::from_pkcs8(curve, der).is_err()
        }),
        "PRIVATE KEY" => {
            RsaKeyPair::from_pkcs8(der).is_ok()
                || Ed25519KeyPair::from_pkcs8(der).is_ok()
                || curves.any(|curve| EcdsaKeyPair::from_pkcs8(curve, der).is_ok())
        }
        _ => false,
    }
}
