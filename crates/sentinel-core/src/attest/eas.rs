//! Encodes Ethereum Attestation Service (EAS) calls for a bundle, and verifies attestation records.

use alloy_primitives::{Address, B256, Bytes, U256, address, keccak256};
use alloy_sol_types::{SolCall, SolValue, sol};
use jiff::Timestamp;
use serde::Serialize;

use super::{BundleHeader, BundleVerificationError, header::BUNDLE_VERSION};

/// The EAS contract. It is an OP Stack predeploy, so its address is the same on Base and Base Sepolia.
pub const EAS_ADDRESS: Address = address!("0x4200000000000000000000000000000000000021");
/// The schema registry contract, which is also an OP Stack predeploy.
pub const SCHEMA_REGISTRY_ADDRESS: Address = address!("0x4200000000000000000000000000000000000020");
/// The EAS schema of a bundle attestation.
pub const ATTESTATION_SCHEMA: &str =
    "string product,string bundleVersion,bytes32 bundleHash,bytes32 merkleRoot,uint64 itemCount,string uri";
const PRODUCT_NAME: &str = "sentinel";

sol! {
    struct Statement {
        string product;
        string bundleVersion;
        bytes32 bundleHash;
        bytes32 merkleRoot;
        uint64 itemCount;
        string uri;
    }

    struct SchemaRecord {
        bytes32 uid;
        address resolver;
        bool revocable;
        string schema;
    }

    struct AttestationRequestData {
        address recipient;
        uint64 expirationTime;
        bool revocable;
        bytes32 refUID;
        bytes data;
        uint256 value;
    }

    struct AttestationRequest {
        bytes32 schema;
        AttestationRequestData data;
    }

    #[derive(Default)]
    struct Attestation {
        bytes32 uid;
        bytes32 schema;
        uint64 time;
        uint64 expirationTime;
        uint64 revocationTime;
        bytes32 refUID;
        address recipient;
        address attester;
        bool revocable;
        bytes data;
    }

    event Attested(address indexed recipient, address indexed attester, bytes32 uid, bytes32 indexed schemaUID);

    function register(string schema, address resolver, bool revocable) returns (bytes32);
    function getSchema(bytes32 uid) returns (SchemaRecord);
    function attest(AttestationRequest request) returns (bytes32);
    function getAttestation(bytes32 uid) returns (Attestation);
}

/// A contract call without the nonce and fees, which come from the node. It transfers no ether.
#[derive(Serialize)]
pub struct EasContractCall {
    /// The contract's address.
    pub to: Address,
    /// The ABI-encoded call.
    pub data: Bytes,
}

/// An attestation that is valid and matches the bundle being verified.
#[derive(Debug, Serialize)]
pub struct VerifiedAttestation {
    /// The attestation's identifier.
    pub uid: B256,
    /// The address that attested.
    pub attester: Address,
    /// The time of the attestation.
    pub attested_at: Timestamp,
    /// The bundle location that the attester recorded.
    pub uri: String,
}

/// Returns the UID that the registry derives for [`ATTESTATION_SCHEMA`] as a revocable schema without a resolver.
pub fn compute_schema_uid() -> B256 {
    keccak256((ATTESTATION_SCHEMA, Address::ZERO, true).abi_encode_packed())
}

/// Returns the call that registers [`ATTESTATION_SCHEMA`].
pub fn build_registration_call() -> EasContractCall {
    let call = registerCall { schema: ATTESTATION_SCHEMA.into(), resolver: Address::ZERO, revocable: true };
    EasContractCall { to: SCHEMA_REGISTRY_ADDRESS, data: call.abi_encode().into() }
}

/// Returns the call that attests to the bundle with `header`, located at `uri`.
pub fn build_attestation_call(header: &BundleHeader, uri: &str) -> EasContractCall {
    let data = AttestationRequestData {
        recipient: Address::ZERO,
        expirationTime: 0,
        revocable: true,
        refUID: B256::ZERO,
        data: encode_statement(header, uri).into(),
        value: U256::ZERO,
    };
    EasContractCall {
        to: EAS_ADDRESS,
        data: attestCall { request: AttestationRequest { schema: compute_schema_uid(), data } }.abi_encode().into(),
    }
}

fn encode_statement(header: &BundleHeader, uri: &str) -> Vec<u8> {
    let statement = Statement {
        product: PRODUCT_NAME.into(),
        bundleVersion: BUNDLE_VERSION.into(),
        bundleHash: header.compute_hash(),
        merkleRoot: header.merkle_root,
        itemCount: header.item_count,
        uri: uri.into(),
    };
    statement.abi_encode_params()
}

impl Attestation {
    /// Checks that this record attests to `header`, was made by `attester`, and is valid at `now`. The attester is
    /// required because anyone can attest to any root.
    pub fn verify(
        &self,
        header: &BundleHeader,
        attester: Address,
        now: Timestamp,
    ) -> Result<VerifiedAttestation, BundleVerificationError> {
        if self.uid.is_zero() {
            return Err(BundleVerificationError::AttestationNotFound);
        }
        if self.schema != compute_schema_uid() {
            return Err(BundleVerificationError::SchemaMismatch);
        }
        if self.attester != attester {
            return Err(BundleVerificationError::AttesterMismatch { actual: self.attester, expected: attester });
        }

        let uri = Statement::abi_decode_params(&self.data).map(|statement| statement.uri).unwrap_or_default();
        if self.data != encode_statement(header, &uri) {
            return Err(BundleVerificationError::BundleMismatch);
        }
        if self.revocationTime != 0 {
            return Err(BundleVerificationError::Revoked);
        }
        if self.expirationTime != 0 && to_timestamp(self.expirationTime) <= now {
            return Err(BundleVerificationError::Expired);
        }
        Ok(VerifiedAttestation { uid: self.uid, attester, attested_at: to_timestamp(self.time), uri })
    }
}

/// Converts Unix `seconds` to a timestamp, saturating at the latest one.
fn to_timestamp(seconds: u64) -> Timestamp {
    seconds.try_into().ok().and_then(|seconds| Timestamp::from_second(seconds).ok()).unwrap_or(Timestamp::MAX)
}
