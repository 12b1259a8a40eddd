//! Tests of bundles, inclusion proofs and attestations.

use alloy_sol_types::SolCall;
use jiff::Timestamp;
use proptest::{collection::vec, prelude::*, sample::Index};
use sentinel_test_util::build_proptest_config;
use serde_json::{Value, json};

use super::{eas::Attestation, *};
use crate::payment::evm::EvmSigner;

fn create_signer(byte: u8) -> EvmSigner {
    EvmSigner::new([byte; 32]).unwrap()
}

/// Returns a bundle with one payment for each of `hosts`, signed by `key` if that is set.
fn build_bundle(hosts: &[impl AsRef<str>], key: Option<&EvmSigner>) -> Value {
    let mut text = Vec::new();
    let mut writer = BundleWriter::new(&mut text).unwrap();
    for (id, host) in (0..).zip(hosts) {
        let mut item = BundleItem::new(BundleItemKind::Payment, id.to_string());
        item.set_field("host", host.as_ref());
        writer.write_item(item, [id; 16]).unwrap();
    }
    writer
        .finish(BundleTimeRange { since: Some(Timestamp::UNIX_EPOCH), until: None }, Timestamp::UNIX_EPOCH, key)
        .unwrap();
    serde_json::from_slice(&text).unwrap()
}

fn verify_document(
    text: impl ToString,
    signer: Option<Address>,
) -> Result<(VerifiedBundle, Vec<BundleItem>), BundleVerificationError> {
    let mut items = Vec::new();
    match read_bundle(text.to_string().as_bytes(), signer, |_, item| items.push(item)) {
        Ok(verified) => Ok((verified, items)),
        Err(BundleReadError::Verification(error)) => Err(error),
        Err(BundleReadError::Io(error)) => panic!("{error}"),
    }
}

fn build_proof(bundle: &Value, index: usize) -> Value {
    let (verified, items) = verify_document(bundle, None).unwrap();
    json!(verified.build_inclusion_proof(index as u64, items[index].clone()).unwrap())
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn any_item_mutation_changes_the_root(
        hosts in vec(".{0,6}", 2..40),
        item_index: Index,
        field: Index,
        mutation in 0..7,
    ) {
        let mut bundle = build_bundle(&hosts, None);
        prop_assert_eq!(verify_document(&bundle, None).unwrap().1.len(), hosts.len());
        let items = bundle["items"].as_array_mut().unwrap();
        let item_index = item_index.index(hosts.len());
        let field = *field.get(&["id", "host", "salt"]);
        match mutation {
            0 => items[item_index][field] = json!(format!("{}0", items[item_index][field].as_str().unwrap())),
            1 => items[item_index]["type"] = json!("file"),
            2 => items[item_index]["note"] = json!(""),
            3 => drop(items[item_index].as_object_mut().unwrap().remove("host")),
            4 => items.swap(item_index, (item_index + 1) % hosts.len()),
            5 => drop(items.remove(item_index)),
            _ => items.insert(item_index, items[item_index].clone()),
        }
        bundle["header"]["item_count"] = json!(items.len());
        prop_assert_eq!(verify_document(&bundle, None).err(), Some(BundleVerificationError::MerkleRootMismatch));
    }

    #[test]
    fn proof_verifies_only_its_item_and_index(hosts in vec("[a-z]{9}", 2..40), item_index: Index, path_step: Index) {
        let bundle = build_bundle(&hosts, None);
        let item_index = item_index.index(hosts.len());
        let proof = build_proof(&bundle, item_index);
        let next = (item_index + 1) % hosts.len();
        prop_assert_eq!(json!(verify_document(&proof, None).unwrap().1), json!([bundle["items"][item_index]]));
        prop_assert_eq!(hosts.iter().filter(|host| proof.to_string().contains(*host)).count(), 1);
        let path_step = format!("/path/{}", path_step.index(proof["path"].as_array().unwrap().len()));
        for (pointer, value) in [
            ("/item", bundle["items"][next].clone()),
            ("/item/host", json!("other")),
            ("/index", json!(next)),
            ("/path", json!([])),
            (&path_step, json!(B256::ZERO)),
        ] {
            let mut mutated = proof.clone();
            *mutated.pointer_mut(pointer).unwrap() = value;
            let error = verify_document(mutated, None).err();
            prop_assert_eq!(error, Some(BundleVerificationError::InvalidMerklePath), "{}", pointer);
        }
    }

    #[test]
    fn mutated_text_is_rejected_or_equivalent(
        is_proof: bool,
        start: Index,
        length in 0..4usize,
        replacement in r#"[\[\]{}",:\\0-9a-fé \n]{0,2}"#,
    ) {
        let bundle = build_bundle(&["a.test", "b.test"], Some(&create_signer(1)));
        let signer = Some(create_signer(1).address());
        let mut text = if is_proof { build_proof(&bundle, 1) } else { bundle }.to_string();
        let (before, items) = verify_document(&text, signer).unwrap();
        let start = start.index(text.len());
        text.replace_range(start..(start + length).min(text.len()), &replacement);
        if let Ok((after, items_after)) = verify_document(&text, signer) {
            prop_assert_eq!((after.header.compute_hash(), items_after), (before.header.compute_hash(), items));
        }
    }
}

#[test]
fn rejects_removed_or_replaced_signature() {
    let owner = create_signer(1).address();
    let other_signer = create_signer(2).address();
    let [owner_bundle, other_bundle] =
        [1, 2].map(|byte| build_bundle(&["a.test", "b.test", "c.test"], Some(&create_signer(byte))));
    let other_signature = &other_bundle["header"]["signature"];
    for document in [build_proof(&owner_bundle, 0), owner_bundle] {
        assert!(verify_document(&document, Some(owner)).is_ok());
        for (changes, error) in [
            (json!({ "signature": null, "signer": null }), BundleVerificationError::Unsigned(owner)),
            (json!({ "signature": null }), BundleVerificationError::InvalidSignature),
            (json!({ "signature": "0x" }), BundleVerificationError::InvalidSignature),
            (json!({ "signer": null }), BundleVerificationError::InvalidSignature),
            (json!({ "signature": other_signature }), BundleVerificationError::InvalidSignature),
            (
                json!({ "signature": other_signature, "signer": other_signer }),
                BundleVerificationError::SignerMismatch { actual: other_signer, expected: owner },
            ),
            (json!({ "created_at": "2020-01-01T00:00:00Z" }), BundleVerificationError::InvalidSignature),
            (json!({ "since": null }), BundleVerificationError::InvalidSignature),
            (json!({ "until": "2020-01-01T00:00:00Z" }), BundleVerificationError::InvalidSignature),
        ] {
            let mut mutated = document.clone();
            mutated["header"].as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            assert_eq!(verify_document(mutated, Some(owner)).err(), Some(error), "{changes}");
        }
    }
}

#[test]
fn rejects_content_that_no_hash_covers() {
    let text = build_bundle(&["a.test"], None).to_string();
    for (old, new, expected) in [
        (r#""host":"#, r#""host":"b.test","host":"#, "duplicate key \"host\""),
        (r#""items":"#, r#""items":[],"items":"#, "duplicate top-level key"),
        (r#""items":"#, r#""total":"1","items":"#, "unknown field `total`"),
        (r#""items":"#, r#""index":0,"items":"#, "a bundle has items"),
        (r#""since":"#, r#""note":"\u001b","since":"#, "unknown field `note`"),
        ("bundle/1", "bundle/2", "unknown variant `sentinel-bundle/2`"),
        ("null}}", "null}}{}", "trailing characters"),
        ("a.test", &"a".repeat(2 << 20), "longer than 1 MiB"),
    ] {
        let error = verify_document(text.replace(old, new), None).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn attestation_must_match_bundle_and_be_valid() {
    let build_header =
        |key: Option<&EvmSigner>| verify_document(build_bundle(&["a.test"], key), None).unwrap().0.header;
    let owner = create_signer(1).address();
    let signed_header = build_header(Some(&create_signer(1)));
    let unsigned_header = build_header(None);
    let encode_data = |header| {
        eas::attestCall::abi_decode(&eas::build_attestation_call(header, "ipfs://a").data).unwrap().request.data.data
    };
    let uid = B256::repeat_byte(1);
    let schema = eas::compute_schema_uid();
    let now = Timestamp::from_second(100).unwrap();
    let valid_record =
        || Attestation { uid, schema, attester: owner, data: encode_data(&signed_header), ..Attestation::default() };
    assert_eq!(valid_record().verify(&signed_header, owner, now).unwrap().uri, "ipfs://a");
    for (record, error) in [
        (Attestation::default(), BundleVerificationError::AttestationNotFound),
        (Attestation { schema: uid, ..valid_record() }, BundleVerificationError::SchemaMismatch),
        (
            Attestation { attester: eas::EAS_ADDRESS, ..valid_record() },
            BundleVerificationError::AttesterMismatch { actual: eas::EAS_ADDRESS, expected: owner },
        ),
        (
            Attestation { data: encode_data(&unsigned_header), ..valid_record() },
            BundleVerificationError::BundleMismatch,
        ),
        (Attestation { data: [0xff; 200].into(), ..valid_record() }, BundleVerificationError::BundleMismatch),
        (Attestation { revocationTime: 1, ..valid_record() }, BundleVerificationError::Revoked),
        (Attestation { expirationTime: 100, ..valid_record() }, BundleVerificationError::Expired),
    ] {
        assert_eq!(record.verify(&signed_header, owner, now).err(), Some(error));
    }
}
