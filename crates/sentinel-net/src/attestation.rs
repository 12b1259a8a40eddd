//! Posts a bundle's attestation to the Ethereum Attestation Service (EAS), and fetches attestations from it.

use alloy_primitives::B256;
use jiff::Timestamp;
use sentinel_core::{
    attest::{
        BundleHeader, BundleVerificationError,
        eas::{self, Attestation, VerifiedAttestation},
    },
    policy::SecretUrl,
};
use serde::Serialize;

use crate::{
    clients::eas::{EasClient, EasError, GasPayer, PostedAttestation},
    upstream::{UpstreamClient, rpc::RpcClient},
};

/// The JSON-RPC node of a chain on which EAS is deployed.
pub struct AttestationNode<'a> {
    /// The client through which the node is reached.
    pub upstream: &'a UpstreamClient,
    /// The node's URL.
    pub url: &'a SecretUrl,
    /// The chain that the node must serve. It is checked before any other call.
    pub chain_id: u64,
}

/// An attestation that was mined, read back from the chain and verified.
#[derive(Serialize)]
pub struct ConfirmedAttestation {
    /// The transactions that were sent.
    #[serde(flatten)]
    pub transactions: PostedAttestation,
    /// The attestation as it was read back.
    #[serde(flatten)]
    pub attestation: VerifiedAttestation,
}

/// An error from [`AttestationNode::post_attestation`].
#[derive(Debug, thiserror::Error)]
pub enum PostAttestationError {
    /// A call to the node failed.
    #[error(transparent)]
    Eas(#[from] EasError),
    /// The given transaction was mined, but the attestation on the chain does not match the bundle.
    #[error("transaction {0} was mined, but as read back, {1}")]
    ReadBackMismatch(B256, BundleVerificationError),
}

impl AttestationNode<'_> {
    /// Posts the attestation of the bundle with `header`, then reads it back and verifies it.
    ///
    /// `uri` is published with the attestation and may be empty. `payer` signs the transactions and pays for gas.
    pub async fn post_attestation(
        &self,
        header: &BundleHeader,
        uri: &str,
        payer: &GasPayer<'_>,
    ) -> Result<ConfirmedAttestation, PostAttestationError> {
        let call = eas::build_attestation_call(header, uri);
        let (transactions, record) = self.connect().await?.post_attestation(&call, payer).await?;
        let attestation = record
            .verify(header, payer.signer.address(), Timestamp::now())
            .map_err(|error| PostAttestationError::ReadBackMismatch(transactions.transaction, error))?;
        Ok(ConfirmedAttestation { transactions, attestation })
    }

    /// Fetches the attestation with `uid`, without verifying it.
    pub async fn fetch_attestation(&self, uid: B256) -> Result<Attestation, EasError> {
        self.connect().await?.fetch_attestation(uid).await
    }

    async fn connect(&self) -> Result<EasClient, EasError> {
        EasClient::connect(RpcClient::new(self.upstream, self.url), self.chain_id).await
    }
}
