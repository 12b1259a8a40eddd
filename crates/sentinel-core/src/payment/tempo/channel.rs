//! TIP-1034 payment channels: the calls that fund one, and the vouchers that spend from it.
//!
//! A channel's id is the hash of its descriptor, the escrow and the chain. A signature over the id therefore proves
//! the token and the payee.

use alloy_primitives::{Address, B256, U256, address, aliases::U96, keccak256};
use alloy_sol_types::{SolStruct, SolValue, sol};

use super::{TempoOperation, envelope::TempoTransaction};
use crate::{
    payment::{
        ChannelUpdate, PaymentTerms, authorization::EvmSignature, chain::KnownChain, evm, signed::SignedPayment,
        token_call::decode_call_arguments,
    },
    refusal::Refusal,
};

/// The address of the channel escrow precompile on every Tempo network.
pub(crate) const ESCROW_ADDRESS: Address = address!("0x4d50500000000000000000000000000000000000");

sol! {
    /// The immutable parameters of a channel.
    struct Descriptor {
        address payer;
        address payee;
        address operator;
        address token;
        bytes32 salt;
        address authorizedSigner;
        bytes32 expiringNonceHash;
    }

    struct Voucher {
        bytes32 channelId;
        uint96 cumulativeAmount;
    }

    struct CloseAuthorization {
        bytes32 channelId;
        uint96 cumulativeAmount;
    }

    function open(
        address payee, address operator, address token, uint96 deposit, bytes32 salt, address authorizedSigner
    );
    function topUp(Descriptor descriptor, uint96 additionalDeposit);
    function requestClose(Descriptor descriptor);
    function withdraw(Descriptor descriptor);
}

/// A channel on one network.
pub(crate) struct TempoChannel<'a> {
    /// The id under which the escrow stores the channel.
    pub id: B256,
    /// The parameters that `id` is the hash of.
    pub descriptor: Descriptor,
    chain: KnownChain<'a>,
}

impl<'a> TempoChannel<'a> {
    /// Computes the id of the channel that `descriptor` defines on `chain`.
    pub(crate) fn new(descriptor: Descriptor, chain: KnownChain<'a>) -> Result<Self, Refusal> {
        let id = keccak256((descriptor.clone(), ESCROW_ADDRESS, U256::from(chain.get_evm_chain_id()?)).abi_encode());
        Ok(Self { id, descriptor, chain })
    }

    /// Prices a voucher that lets the payee claim `cumulative_amount` in total.
    pub(crate) fn price_voucher(
        &self,
        cumulative_amount: U96,
        signature: &EvmSignature,
    ) -> Result<SignedPayment, Refusal> {
        let digest = self.hash_message(&Voucher { channelId: self.id, cumulativeAmount: cumulative_amount })?;
        if !signature.may_be_signed_by(self.get_signer(), digest) {
            return Err(self.chain.build_signature_mismatch(self.get_signer()));
        }
        let voucher_amount = U256::from(cumulative_amount);
        let nonce = format!("{}:{voucher_amount}", self.id);
        let terms = self.to_terms(voucher_amount)?;
        let signed =
            signature.to_signed_payment(digest, TempoOperation::Voucher.as_str(), terms, self.descriptor.payer, nonce);
        Ok(SignedPayment {
            channel_update: Some(ChannelUpdate { id: self.id, deposit_amount: U256::ZERO, voucher_amount }),
            ..signed
        })
    }

    /// Checks that the payer or its authorized signer agreed to close the channel at `cumulative_amount`.
    pub(crate) fn verify_close(&self, cumulative_amount: U96, signature: &EvmSignature) -> Result<(), Refusal> {
        let message = CloseAuthorization { channelId: self.id, cumulativeAmount: cumulative_amount };
        let digest = self.hash_message(&message)?;
        if signature.may_be_signed_by(self.get_signer(), digest)
            || signature.may_be_signed_by(self.descriptor.payer, digest)
        {
            return Ok(());
        }
        Err(self.chain.build_signature_mismatch(self.get_signer()))
    }

    /// Returns the address that signs vouchers: the authorized signer, or the payer if there is none.
    fn get_signer(&self) -> Address {
        let Descriptor { payer, authorizedSigner: authorized_signer, .. } = self.descriptor;
        if authorized_signer.is_zero() { payer } else { authorized_signer }
    }

    fn hash_message(&self, message: &impl SolStruct) -> Result<B256, Refusal> {
        let domain =
            evm::build_domain(self.chain.get_evm_chain_id()?, ESCROW_ADDRESS, "TIP20 Channel Reserve", Some("1"));
        Ok(message.eip712_signing_hash(&domain))
    }

    fn to_terms(&self, atomic_amount: U256) -> Result<PaymentTerms, Refusal> {
        let asset = self.chain.find_token(&self.descriptor.token.to_string())?;
        Ok(PaymentTerms::new(asset, self.descriptor.payee.to_string(), atomic_amount))
    }
}

/// A call that a payer makes to the escrow.
pub(crate) struct EscrowCall {
    /// [`TempoOperation::Open`], [`TempoOperation::TopUp`] or [`TempoOperation::Withdraw`].
    pub(crate) operation: TempoOperation,
    descriptor: Descriptor,
    deposit: U96,
}

impl EscrowCall {
    /// Decodes the call of `transaction`. Returns `None` unless it is the only call, and one that a payer makes.
    pub(crate) fn decode(transaction: &TempoTransaction) -> Option<Self> {
        let [call] = &transaction.calls[..] else { return None };
        if call.target != ESCROW_ADDRESS {
            return None;
        }
        if let Some(open) = decode_call_arguments::<openCall>(&call.input) {
            let descriptor = Descriptor {
                payer: transaction.sender,
                payee: open.payee,
                operator: open.operator,
                token: open.token,
                salt: open.salt,
                authorizedSigner: open.authorizedSigner,
                expiringNonceHash: transaction.expiring_nonce_hash,
            };
            return Some(Self { operation: TempoOperation::Open, descriptor, deposit: open.deposit });
        }
        if let Some(topUpCall { descriptor, additionalDeposit: deposit }) = decode_call_arguments(&call.input) {
            return Some(Self { operation: TempoOperation::TopUp, descriptor, deposit });
        }
        let descriptor = decode_call_arguments(&call.input)
            .map(|requestCloseCall { descriptor }| descriptor)
            .or_else(|| decode_call_arguments(&call.input).map(|withdrawCall { descriptor }| descriptor))?;
        Some(Self { operation: TempoOperation::Withdraw, descriptor, deposit: U96::ZERO })
    }

    /// Prices `transaction`, which contains this call, as the amount that it deposits.
    pub(crate) fn price_deposit(self, transaction: &TempoTransaction) -> Result<SignedPayment, Refusal> {
        let channel = TempoChannel::new(self.descriptor, transaction.chain)?;
        let deposit = U256::from(self.deposit);
        let signed =
            transaction.to_signed_payment(self.operation, channel.to_terms(deposit)?, transaction.expiring_nonce_hash);
        Ok(SignedPayment {
            channel_update: Some(ChannelUpdate { id: channel.id, deposit_amount: deposit, voucher_amount: U256::ZERO }),
            ..signed
        })
    }
}
