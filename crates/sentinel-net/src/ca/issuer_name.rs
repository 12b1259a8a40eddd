//! Copies the CA's subject name into a leaf's issuer field byte for byte, which is how verifiers compare them.
//!
//! rcgen keeps one value per attribute type, so it truncates a name such as `DC=example, DC=corp, CN=CA`, which is the
//! usual form in Active Directory.

use rcgen::{Error, SigningKey};
use rustls::pki_types::CertificateDer;
use x509_parser::{
    asn1_rs::{Any, FromDer},
    parse_x509_certificate,
};

const SEQUENCE_TAG: u8 = 0x30;
const BIT_STRING_TAG: u8 = 0x03;

/// Marks a length in long form, in which the first byte gives the number of length bytes.
const LONG_FORM_FLAG: u8 = 0x80;
/// The index of the issuer in `TBSCertificate`, after the version, serial number and algorithm (RFC 5280, section 4.1).
const ISSUER_FIELD_INDEX: usize = 3;

/// Returns `leaf` with the subject of `ca` as its issuer, signed again with `key` if that changes it.
pub(crate) fn copy_issuer_name(
    leaf: CertificateDer<'static>,
    ca: &CertificateDer<'_>,
    key: &impl SigningKey,
) -> Result<CertificateDer<'static>, Error> {
    let (_, ca) = parse_x509_certificate(ca).map_err(|_| Error::CouldNotParseCertificate)?;
    let [tbs_certificate, algorithm, _] = split_der_sequence(&leaf)?[..] else {
        return Err(Error::CouldNotParseCertificate);
    };
    let mut fields = split_der_sequence(tbs_certificate)?;
    if fields[ISSUER_FIELD_INDEX] == ca.subject().as_raw() {
        return Ok(leaf);
    }
    fields[ISSUER_FIELD_INDEX] = ca.subject().as_raw();
    let tbs_certificate = encode_der(SEQUENCE_TAG, &fields);
    let signature = encode_der(BIT_STRING_TAG, &[&[0], &key.sign(&tbs_certificate)?]);
    Ok(encode_der(SEQUENCE_TAG, &[&tbs_certificate, algorithm, &signature]).into())
}

/// Returns the encoding of each element of the DER `sequence`.
fn split_der_sequence(sequence: &[u8]) -> Result<Vec<&[u8]>, Error> {
    let parse_element = |bytes| Any::from_der(bytes).map_err(|_| Error::CouldNotParseCertificate);
    let mut rest = parse_element(sequence)?.1.data;
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let remainder = parse_element(rest)?.0;
        fields.push(&rest[..rest.len() - remainder.len()]);
        rest = remainder;
    }
    Ok(fields)
}

/// Encodes a DER element with `tag` whose content is the concatenation of `parts`.
fn encode_der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length_bytes: Vec<u8> = content.len().to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
    match length_bytes[..] {
        [length @ ..LONG_FORM_FLAG] => [&[tag, length], &*content].concat(),
        _ => [&[tag, LONG_FORM_FLAG | length_bytes.len() as u8], &*length_bytes, &*content].concat(),
    }
}
