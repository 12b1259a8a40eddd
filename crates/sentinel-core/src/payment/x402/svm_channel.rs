//! Decodes the instruction that opens a payment channel for the `upto` scheme on Solana.

use solana_address::Address;

use crate::{
    payment::{
        json::{JsonFields, refuse_malformed, refuse_unsupported},
        solana::{SolanaInstruction, TOKEN_PROGRAMS, derive_program_address, derive_token_account},
    },
    refusal::Refusal,
};

/// The payment channel program.
const CHANNEL_PROGRAM: Address = Address::from_str_const("CHNLxYvVA28MJP9PrFuDXccuoGXAx7jBacfLEkahyGsX");
/// The first byte of the channel program's `open` instruction.
const OPEN_DISCRIMINATOR: u8 = 1;
/// A recipient's share of 100%, in basis points.
const FULL_SHARE_BPS: u16 = 10_000;

/// An `open` instruction whose accounts are consistent with its arguments.
pub(super) struct ChannelOpening {
    /// The account that funds the deposit.
    pub payer: Address,
    /// The account that pays the channel's rent in SOL.
    pub rent_payer: Address,
    /// The token that is deposited.
    pub mint: Address,
    /// The address of the channel, which is also its id.
    pub channel: Address,
    authorized_signer: Address,
    token_program: Address,
    arguments: ChannelOpenArguments,
}

impl ChannelOpening {
    /// Decodes `instruction`. Fails unless it opens a channel that pays one recipient in full, and the addresses of
    /// the channel and of both token accounts are derived from its terms.
    pub(super) fn decode(instruction: &SolanaInstruction) -> Result<Self, Refusal> {
        let SolanaInstruction { program: CHANNEL_PROGRAM, accounts, data } = instruction else {
            return Err(instruction.refuse_unknown_instruction());
        };
        let refuse_instruction =
            || refuse_unsupported("a Solana channel instruction other than an opening that pays one recipient in full");
        let arguments = ChannelOpenArguments::decode(data).ok_or_else(refuse_instruction)?;
        let [payer, rent_payer, payee, mint, signer, channel, source, vault, token_program, _, _, _, _, _] =
            accounts[..]
        else {
            return Err(refuse_instruction());
        };

        let salt = arguments.salt.to_le_bytes();
        let slot = arguments.slot.to_le_bytes();
        let seeds: [&[u8]; 7] =
            [b"channel", payer.as_ref(), payee.as_ref(), mint.as_ref(), signer.as_ref(), &salt, &slot];
        let is_token_account_of = |account, owner| derive_token_account(owner, &token_program, &mint) == Some(account);
        let is_derived = derive_program_address(&seeds, &CHANNEL_PROGRAM) == Some(channel)
            && is_token_account_of(source, &payer)
            && is_token_account_of(vault, &channel);
        if !is_derived || !TOKEN_PROGRAMS.contains(&token_program) {
            return Err(refuse_malformed("the channel's accounts do not follow from its terms"));
        }
        Ok(Self { payer, rent_payer, mint, channel, authorized_signer: signer, token_program, arguments })
    }

    /// Returns the address that receives what the seller claims.
    pub(super) fn recipient(&self) -> Address {
        self.arguments.recipient
    }

    /// Returns the deposit in atomic units.
    pub(super) fn deposit(&self) -> u64 {
        self.arguments.deposit
    }

    /// Checks that the unsigned members of the payment's `payload` and of the offer's `extra` match the instruction.
    pub(super) fn check_matches_unsigned_fields(&self, payload: JsonFields, extra: JsonFields) -> Result<(), Refusal> {
        payload.check_matches_signed("from", self.payer)?;
        payload.check_matches_signed("channelId", self.channel)?;
        payload.check_matches_signed("authorizedSigner", self.authorized_signer)?;
        payload.check_matches_signed("deposit", self.arguments.deposit)?;
        payload.check_matches_signed("maxAmount", self.arguments.deposit)?;
        payload.check_matches_signed("nonce", self.arguments.salt)?;
        payload.check_matches_signed("openSlot", self.arguments.slot)?;

        extra.check_matches_signed("receiverAuthorizer", self.authorized_signer)?;
        extra.check_matches_signed("tokenProgram", self.token_program)?;
        extra.check_matches_signed("withdrawDelay", self.arguments.grace_seconds)
    }
}

/// The arguments of the channel program's `open`.
struct ChannelOpenArguments {
    salt: u64,
    deposit: u64,
    /// The delay before the payer can withdraw, which the offer calls `withdrawDelay`.
    grace_seconds: u32,
    /// The Solana slot that the payload calls `openSlot`. It is a seed of the channel address.
    slot: u64,
    recipient: Address,
}

impl ChannelOpenArguments {
    /// Decodes `data`. Returns `None` unless it is an `open` with exactly one recipient, who receives the full share.
    fn decode(data: &[u8]) -> Option<Self> {
        match wincode::deserialize_exact::<(u8, u64, u64, u32, u64, u32, [u8; 32], u16)>(data).ok()? {
            (OPEN_DISCRIMINATOR, salt, deposit, grace_seconds, slot, 1, recipient, FULL_SHARE_BPS) => {
                Some(Self { salt, deposit, grace_seconds, slot, recipient: recipient.into() })
            }
            _ => None,
        }
    }
}
