//! Parses and verifies EIP-3009 and Permit2 authorizations, the EVM signatures that let a third party transfer tokens.

use std::sync::Arc;

use alloy_primitives::{Address, B256, U256, keccak256};
use alloy_sol_types::{SolStruct, sol};

use super::{
    PaymentTerms,
    chain::KnownChain,
    challenge::Offer,
    evm::{self, TransferWithAuthorization},
    json::{JsonFields, refuse_unsupported},
    signed::SignedPayment,
};
use crate::{
    asset::{Asset, parse_evm_address},
    refusal::Refusal,
};

sol! {
    /// An EIP-3009 authorization that only `to` can submit, which lets a collector contract bind the nonce to further
    /// terms.
    struct ReceiveWithAuthorization {
        address from;
        address to;
        uint256 value;
        uint256 validAfter;
        uint256 validBefore;
        bytes32 nonce;
    }
}

/// The signature of an externally owned account (EOA) or of a smart wallet.
pub(crate) struct EvmSignature(pub Vec<u8>);

impl EvmSignature {
    /// Parses the hex string in the `signature` member of `fields`.
    pub(crate) fn parse(fields: JsonFields) -> Result<Self, Refusal> {
        let bytes = fields.get_hex_bytes("signature")?;
        if bytes.len() < evm::EOA_SIGNATURE_BYTES {
            return Err(fields.build_field_error("signature", "is shorter than 65 bytes"));
        }
        Ok(Self(bytes))
    }

    /// Returns whether the signature has the length of a plain ECDSA signature, whose signer can be recovered offline.
    pub(crate) fn is_eoa_signature(&self) -> bool {
        self.0.len() == evm::EOA_SIGNATURE_BYTES
    }

    /// Returns whether `payer` may have signed `digest`. A smart wallet's signature always passes: only the chain can
    /// verify it, so the proxy requires its terms to match a challenge instead.
    pub(crate) fn may_be_signed_by(&self, payer: Address, digest: B256) -> bool {
        !self.is_eoa_signature() || evm::recover_signer(digest, &self.0) == Some(payer)
    }

    /// Returns the fingerprint of the authorization, a hash that is used to detect duplicates.
    ///
    /// It includes `payer`, which a Permit2 digest omits. It also includes an unverified signature, which may cover any
    /// terms, so that only identical bytes count as a duplicate.
    pub(crate) fn compute_fingerprint(&self, payer: Address, digest: B256) -> B256 {
        let unverified_bytes: &[u8] = if self.is_eoa_signature() { &[] } else { &self.0 };
        keccak256([digest.as_slice(), payer.as_slice(), unverified_bytes].concat())
    }

    /// Returns the payment of `terms` that this signature over `digest` authorizes.
    pub(crate) fn to_signed_payment(
        &self,
        digest: B256,
        method: &'static str,
        terms: PaymentTerms,
        payer: Address,
        nonce: String,
    ) -> SignedPayment {
        let signed =
            SignedPayment::new(method, terms, payer.to_string(), nonce, self.compute_fingerprint(payer, digest));
        SignedPayment { is_signature_verified: self.is_eoa_signature(), ..signed }
    }
}

/// Unsigned information that suggests the token in whose EIP-712 domain a message was signed.
pub(crate) struct DomainHints<'a> {
    /// The network that the payment names.
    pub chain: KnownChain<'a>,
    /// The token that the payment names. An x402 v1 payment names none.
    pub token: Option<Arc<Asset>>,
    /// The domain name and version that the payment states.
    pub domain: Option<(&'a str, &'a str)>,
    /// The offers that the host made recently.
    pub recent_offers: &'a [Offer],
}

impl DomainHints<'_> {
    /// Returns the token in whose domain `payer` signed `message`, and the signed digest.
    ///
    /// It tries the stated domain, then the domains of the recent offers whose terms satisfy `matches_offer`, then
    /// those in the asset registry.
    pub(crate) fn verify_token_domain(
        &self,
        message: &impl SolStruct,
        payer: Address,
        signature: &EvmSignature,
        matches_offer: impl Fn(&PaymentTerms) -> bool,
    ) -> Result<(Arc<Asset>, B256), Refusal> {
        let chain = self.chain;
        let chain_id = chain.get_evm_chain_id()?;
        let stated_domain = self.token.iter().zip(self.domain);
        let offered_domains = self
            .recent_offers
            .iter()
            .filter(|offer| matches_offer(&offer.terms))
            .filter_map(|offer| Some((&offer.terms.asset, offer.get_token_domain()?)));
        let registered_domains =
            chain.iter_tokens().flat_map(|asset| asset.list_domains().map(move |domain| (asset, domain)));

        stated_domain
            .chain(offered_domains)
            .chain(registered_domains)
            .filter(|(asset, _)| asset.network == chain.network)
            .filter(|(asset, _)| self.token.as_ref().is_none_or(|token| token == *asset))
            .find_map(|(asset, (name, version))| {
                let domain = evm::build_domain(chain_id, parse_evm_address(&asset.address)?, name, Some(version));
                let digest = message.eip712_signing_hash(&domain);
                signature.may_be_signed_by(payer, digest).then(|| (asset.clone(), digest))
            })
            .ok_or_else(|| chain.build_signature_mismatch(payer))
    }
}

/// The fields of an EIP-3009 message.
pub(crate) struct Eip3009Authorization(pub TransferWithAuthorization);

impl Eip3009Authorization {
    pub(crate) fn parse(fields: JsonFields) -> Result<Self, Refusal> {
        Ok(Self(TransferWithAuthorization {
            from: fields.get_address("from")?,
            to: fields.get_address("to")?,
            value: fields.get_u256("value")?,
            validAfter: fields.get_timestamp("validAfter")?,
            validBefore: fields.get_timestamp("validBefore")?,
            nonce: fields.get_b256("nonce")?,
        }))
    }

    /// Verifies `signature` as a `TransferWithAuthorization` directly to the payee.
    pub(crate) fn verify_direct_transfer(
        &self,
        signature: &EvmSignature,
        hints: &DomainHints,
    ) -> Result<SignedPayment, Refusal> {
        self.verify_signature(&self.0, self.0.to, signature, hints)
    }

    /// Verifies `signature` as a `ReceiveWithAuthorization` for a collector contract. The caller must verify that the
    /// nonce commits to `pay_to`.
    pub(crate) fn verify_collector_transfer(
        &self,
        pay_to: Address,
        signature: &EvmSignature,
        hints: &DomainHints,
    ) -> Result<SignedPayment, Refusal> {
        let TransferWithAuthorization { from, to, value, validAfter: valid_after, validBefore: valid_before, nonce } =
            self.0;
        let message =
            ReceiveWithAuthorization { from, to, value, validAfter: valid_after, validBefore: valid_before, nonce };
        self.verify_signature(&message, pay_to, signature, hints)
    }

    /// Verifies `signature` over `typed_message`, which holds these fields in the EIP-712 type that was signed.
    fn verify_signature(
        &self,
        typed_message: &impl SolStruct,
        payee: Address,
        signature: &EvmSignature,
        hints: &DomainHints,
    ) -> Result<SignedPayment, Refusal> {
        let message = &self.0;
        let pay_to = payee.to_string();
        let matches_offer = |terms: &PaymentTerms| terms.pay_to == pay_to && terms.atomic_amount == message.value;
        let (asset, digest) = hints.verify_token_domain(typed_message, message.from, signature, matches_offer)?;
        let terms = PaymentTerms::new(asset, pay_to, message.value);
        let signed = signature.to_signed_payment(digest, "eip3009", terms, message.from, message.nonce.to_string());
        Ok(SignedPayment { valid_before: Some(message.validBefore.saturating_to()), ..signed })
    }
}

/// The fields that every Permit2 message has.
pub(crate) struct Permit2Authorization {
    pub from: Address,
    pub token: Address,
    pub amount: U256,
    pub spender: Address,
    pub nonce: U256,
    pub deadline: U256,
}

impl Permit2Authorization {
    /// Parses `fields`, whose spender must be `spender`. A Permit2 spender can send the tokens anywhere, so only the
    /// scheme's own contract guarantees the payee.
    pub(crate) fn parse(fields: JsonFields, spender: Address) -> Result<Self, Refusal> {
        let permitted = fields.get_object("permitted")?;
        let signed_spender = fields.get_address("spender")?;
        if signed_spender != spender {
            return Err(refuse_unsupported(&format!("a Permit2 payment to the unknown spender {signed_spender}")));
        }
        Ok(Self {
            from: fields.get_address("from")?,
            token: permitted.get_address("token")?,
            amount: permitted.get_u256("amount")?,
            spender,
            nonce: fields.get_u256("nonce")?,
            deadline: fields.get_u256("deadline")?,
        })
    }

    /// Verifies `signature` over `message`, which holds these fields in the scheme's EIP-712 type and commits to
    /// `pay_to`.
    pub(crate) fn verify_signature(
        &self,
        message: &impl SolStruct,
        pay_to: Address,
        signature: &EvmSignature,
        chain: KnownChain,
    ) -> Result<SignedPayment, Refusal> {
        let asset = chain.find_token(&self.token.to_string())?;
        let digest = message.eip712_signing_hash(&evm::build_permit2_domain(chain.get_evm_chain_id()?));
        if !signature.may_be_signed_by(self.from, digest) {
            return Err(chain.build_signature_mismatch(self.from));
        }
        let terms = PaymentTerms::new(asset, pay_to.to_string(), self.amount);
        let signed = signature.to_signed_payment(digest, "permit2", terms, self.from, self.nonce.to_string());
        Ok(SignedPayment { valid_before: Some(self.deadline.saturating_to()), ..signed })
    }
}
