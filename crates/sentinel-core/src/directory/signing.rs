//! Signs and verifies directories and badges as EIP-712 messages. A signature covers the values, not the JSON
//! formatting.

use std::collections::HashSet;

use alloy_primitives::{Address, B256, Bytes};
use alloy_sol_types::SolStruct;
use sentinel_util::text::{escape_unprintable, truncate_chars};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};

use super::{DirectoryFormat, DirectoryProvider, MAX_PROVIDERS, ProviderBadge, ProviderDirectory, render};
use crate::{eip712, host::Host, payment::evm::EvmSigner};

const MAX_ERROR_CHARS: usize = 300;

mod message {
    alloy_sol_types::sol! {
        struct Provider {
            string domain;
            bool testnet;
            uint8 score;
            uint8 confidencePercent;
            uint8 settledPercent;
            uint8 deliveredPercent;
            uint32 paymentsAtLeast;
            uint256 volumeMicroUsdAtLeast;
            uint32 medianLatencyMsAtMost;
        }

        struct Directory {
            string issued;
            uint32 serial;
            uint16 periodDays;
            Provider[] providers;
        }

        struct Badge {
            string issued;
            uint16 periodDays;
            Provider provider;
        }
    }
}

/// The reason that a directory or a badge fails verification.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DirectoryVerificationError {
    /// The document is invalid, for this reason.
    #[error("it is not a directory or a badge ({0})")]
    Malformed(String),
    /// The directory has no signer or no signature.
    #[error("it is not signed")]
    Unsigned,
    /// The signature is not by this declared signer, or covers other values.
    #[error("it is not what {0} signed")]
    SignatureMismatch(Address),
    /// The badge image differs from the rendering of its embedded record.
    #[error("its image does not match its embedded record")]
    ImageMismatch,
}

/// A parsed document whose signature has not been verified.
#[derive(Debug, PartialEq)]
pub enum DirectoryDocument {
    /// A complete directory.
    Directory(ProviderDirectory),
    /// A single provider's badge.
    Badge(ProviderBadge),
}

impl DirectoryDocument {
    /// Parses a directory, a badge record or a badge image. It checks that an image matches its record, but does not
    /// verify any signature.
    pub fn parse(text: &str) -> Result<Self, DirectoryVerificationError> {
        #[derive(Deserialize)]
        struct DirectoryFormatHeader {
            format: DirectoryFormat,
        }
        if text.trim_start().starts_with('<') {
            let record = render::extract_badge_record(text)
                .ok_or(DirectoryVerificationError::Malformed("it holds no record".into()))?;
            let badge: ProviderBadge = parse_json(&record)?;
            let matches_record = render::render_badge_svg(&badge).split_whitespace().eq(text.split_whitespace());
            return matches_record.then_some(Self::Badge(badge)).ok_or(DirectoryVerificationError::ImageMismatch);
        }
        match parse_json::<DirectoryFormatHeader>(text.as_bytes())?.format {
            DirectoryFormat::Directory => parse_json(text.as_bytes()).map(Self::Directory),
            DirectoryFormat::Badge => parse_json(text.as_bytes()).map(Self::Badge),
        }
    }

    /// Validates the document and returns its signer. Anyone can sign, so the caller must check that the signer is
    /// trusted.
    pub fn verify(&self) -> Result<Address, DirectoryVerificationError> {
        validate_providers(self.providers())
            .map_err(|error| DirectoryVerificationError::Malformed(error.to_string()))?;
        let (declared_signer, recovered) = match self {
            Self::Directory(directory @ ProviderDirectory { signer: Some(signer), signature: Some(signature), .. }) => {
                (*signer, eip712::recover_message_signer(&directory.to_eip712_message(), signature))
            }
            Self::Directory(_) => return Err(DirectoryVerificationError::Unsigned),
            Self::Badge(badge) => {
                (badge.signer, eip712::recover_message_signer(&badge.to_eip712_message(), &badge.signature))
            }
        };
        recovered
            .filter(|recovered| *recovered == declared_signer)
            .ok_or(DirectoryVerificationError::SignatureMismatch(declared_signer))
    }

    /// Returns the providers of a directory, or the single provider of a badge.
    pub fn providers(&self) -> &[DirectoryProvider] {
        match self {
            Self::Directory(directory) => &directory.providers,
            Self::Badge(badge) => std::slice::from_ref(&badge.provider),
        }
    }
}

fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, DirectoryVerificationError> {
    let build_error = |cause: String| {
        DirectoryVerificationError::Malformed(escape_unprintable(truncate_chars(&cause, MAX_ERROR_CHARS)))
    };
    serde_json::from_slice::<IgnoredAny>(json).map_err(|error| build_error(format!("it is not JSON: {error}")))?;
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json))
        .map_err(|error| build_error(error.to_string()))
}

/// The reason that a list of providers is invalid.
#[derive(Debug, thiserror::Error)]
enum ProviderListError<'a> {
    #[error("it has more than {MAX_PROVIDERS} providers")]
    TooMany,
    #[error("{0} has a share of more than 100 percent")]
    InvalidPercentage(&'a Host),
    #[error("{0} has a latency of 0, which is reserved for an absent latency")]
    ZeroLatency(&'a Host),
    #[error("{0} is listed twice")]
    Duplicate(&'a Host),
}

fn validate_providers(providers: &[DirectoryProvider]) -> Result<(), ProviderListError<'_>> {
    if providers.len() > MAX_PROVIDERS {
        return Err(ProviderListError::TooMany);
    }
    let mut seen = HashSet::new();
    for provider in providers {
        let domain = &provider.domain;
        if provider.confidence_percent.max(provider.settled_percent).max(provider.delivered_percent) > 100 {
            return Err(ProviderListError::InvalidPercentage(domain));
        }
        // The signed message encodes `None` as 0, so `Some(0)` would have the same signature.
        if provider.median_latency_ms_at_most == Some(0) {
            return Err(ProviderListError::ZeroLatency(domain));
        }
        if !seen.insert((domain, provider.testnet)) {
            return Err(ProviderListError::Duplicate(domain));
        }
    }
    Ok(())
}

impl ProviderDirectory {
    /// Signs the directory with `key`, and returns a signed badge for each provider.
    pub fn sign(&mut self, key: &EvmSigner) -> Vec<ProviderBadge> {
        self.signer = Some(key.address());
        self.signature = Some(eip712::sign_message(key, &self.to_eip712_message()).into());
        self.providers.iter().map(|provider| self.sign_badge(provider, key)).collect()
    }

    fn sign_badge(&self, provider: &DirectoryProvider, key: &EvmSigner) -> ProviderBadge {
        let mut badge = ProviderBadge {
            format: DirectoryFormat::Badge,
            issued: self.issued,
            days: self.days,
            provider: provider.clone(),
            signer: key.address(),
            signature: Bytes::new(),
        };
        badge.signature = eip712::sign_message(key, &badge.to_eip712_message()).into();
        badge
    }

    /// Returns the EIP-712 digest, which identifies the directory's contents.
    pub fn compute_digest(&self) -> B256 {
        eip712::hash_message(&self.to_eip712_message())
    }

    fn to_eip712_message(&self) -> impl SolStruct + use<> {
        message::Directory {
            issued: self.issued.to_string(),
            serial: self.serial,
            periodDays: self.days,
            providers: self.providers.iter().map(DirectoryProvider::to_eip712_message).collect(),
        }
    }
}

impl ProviderBadge {
    fn to_eip712_message(&self) -> impl SolStruct + use<> {
        message::Badge {
            issued: self.issued.to_string(),
            periodDays: self.days,
            provider: self.provider.to_eip712_message(),
        }
    }
}

impl DirectoryProvider {
    fn to_eip712_message(&self) -> message::Provider {
        message::Provider {
            domain: self.domain.to_string(),
            testnet: self.testnet,
            score: f64::from(self.score) as u8,
            confidencePercent: self.confidence_percent,
            settledPercent: self.settled_percent,
            deliveredPercent: self.delivered_percent,
            paymentsAtLeast: self.payments_at_least,
            volumeMicroUsdAtLeast: self.volume_usd_at_least.micros(),
            medianLatencyMsAtMost: self.median_latency_ms_at_most.unwrap_or_default(),
        }
    }
}
