//! Solana transactions of version 1, and payments that are split between recipients.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::prelude::*;
use sentinel_core::{
    asset::AssetRegistry,
    payment::{Payment, rpc, x402},
    refusal::RefusalCode,
};
use serde_json::{Value, json};
use solana_address::Address;

use super::{decode_payment, load_solana_payments, parse_offer};
use crate::support::{
    SeededRng,
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol},
    x402::*,
};

const MINT: Address = Address::from_str_const("EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v");
const TOKEN_PROGRAM: Address = Address::from_str_const("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA");
const ASSOCIATED_TOKEN_PROGRAM: Address = Address::from_str_const("ATokenGPvbdGVxr1b2hvZbsiqW5xWH25efTNsLJA8knL");
const SYSTEM_PROGRAM: Address = Address::new_from_array([0; 32]);
const SPONSOR: Address = Address::new_from_array([200; 32]);

/// A version 1 transaction, written out byte by byte so that it does not depend on the decoder's library.
#[derive(Default)]
struct TransactionBuilder {
    /// Whether [`SPONSOR`] is the fee payer, with an empty signature. Otherwise the sender pays the fee.
    is_sponsored: bool,
    priority_fee_lamports: u64,
    /// The owners whose token accounts are created, at the fee payer's expense.
    created_owners: Vec<Address>,
    /// The owner and the amount of each `TransferChecked`.
    transfers: Vec<(Address, u64)>,
}

impl TransactionBuilder {
    /// Returns the signed transaction in base64.
    fn build(&self) -> String {
        let key = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap();
        let payer = Address::try_from(key.public_key().as_ref()).unwrap();
        let mut addresses = if self.is_sponsored { vec![SPONSOR, payer] } else { vec![payer] };
        let signer_count = addresses.len() as u8;
        let fee_payer = addresses[0];

        let creations = self.created_owners.iter().map(|&owner| {
            let accounts = vec![fee_payer, derive_token_account(owner), owner, MINT, SYSTEM_PROGRAM, TOKEN_PROGRAM];
            (ASSOCIATED_TOKEN_PROGRAM, accounts, vec![1])
        });
        let transfers = self.transfers.iter().map(|&(owner, amount)| {
            let accounts = vec![derive_token_account(payer), MINT, derive_token_account(owner), payer];
            (TOKEN_PROGRAM, accounts, [&[12], &amount.to_le_bytes()[..], &[6]].concat())
        });
        let mut get_index = |address: Address| {
            if !addresses.contains(&address) {
                addresses.push(address);
            }
            addresses.iter().position(|listed| *listed == address).unwrap() as u8
        };
        let mut instruction_headers = Vec::new();
        let mut instruction_payloads = Vec::new();
        for (program, accounts, data) in creations.chain(transfers) {
            instruction_headers.extend([get_index(program), accounts.len() as u8, data.len() as u8, 0]);
            instruction_payloads.extend(accounts.into_iter().map(&mut get_index).chain(data));
        }

        // The version, the header, a configuration mask with only the priority fee, and the blockhash.
        let mut bytes = [&[0x81, signer_count, 0, 0][..], &3u32.to_le_bytes(), &[9; 32]].concat();
        bytes.extend([(instruction_headers.len() / 4) as u8, addresses.len() as u8]);
        bytes.extend(addresses.iter().flat_map(Address::to_bytes));
        bytes.extend(self.priority_fee_lamports.to_le_bytes());
        bytes.extend(instruction_headers);
        bytes.extend(instruction_payloads);
        let signature = key.sign(&bytes);
        if self.is_sponsored {
            bytes.extend([0; 64]);
        }
        bytes.extend(signature.as_ref());
        BASE64_STANDARD.encode(bytes)
    }

    fn build_payment(&self, offer: &Value) -> Value {
        json!({ "x402Version": 2, "accepted": offer, "payload": { "transaction": self.build() } })
    }

    /// Decodes the transaction as the parameter of a node's `sendTransaction`.
    fn decode_for_node(&self) -> Payment {
        let parameters = json!([self.build(), { "encoding": "base64" }]).to_string();
        rpc::decode_send_call("sendTransaction", parameters.as_bytes(), &AssetRegistry::default()).unwrap()
    }
}

fn derive_token_account(owner: Address) -> Address {
    let seeds = [owner.as_ref(), TOKEN_PROGRAM.as_ref(), MINT.as_ref()];
    Address::find_program_address(&seeds, &ASSOCIATED_TOKEN_PROGRAM).0
}

fn create_owner(index: u64) -> Address {
    Address::new_from_array([index as u8 + 1; 32])
}

/// Returns a sponsored transaction that pays `amounts` to the owners 0, 1 and so on.
fn create_transaction(amounts: &[u64]) -> TransactionBuilder {
    let transfers = (0..).map(create_owner).zip(amounts.iter().copied()).collect();
    TransactionBuilder { is_sponsored: true, transfers, ..TransactionBuilder::default() }
}

/// Returns the offer that asks for the transfers of `transaction`.
fn create_offer(transaction: &TransactionBuilder) -> Value {
    let transfers = &transaction.transfers;
    let build_split =
        |(owner, amount): &(Address, u64)| json!({ "payTo": owner.to_string(), "amount": amount.to_string() });
    json!({
        "scheme": "exact",
        "network": "solana:5eykt4UsFv8P8NJdTREpY1vzqKqZKvdp",
        "asset": MINT.to_string(),
        "amount": transfers.iter().map(|(_, amount)| amount).sum::<u64>().to_string(),
        "payTo": transfers[0].0.to_string(),
        "maxTimeoutSeconds": 60,
        "extra": { "transactionVersions": [0, 1], "splits": transfers[1..].iter().map(build_split).collect::<Vec<_>>() },
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn offers_and_meters_official_client_payments() {
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        if has_payment_header(request) {
            return build_receipt_response(200, true, "goods");
        }
        build_402_response(&[load_solana_payments()[&request.uri().path()[1..]]["accepted"].clone()])
    })
    .await;
    let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.03"));
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    for (name, payment) in load_solana_payments().as_object().unwrap() {
        let url = seller.url(&format!("seller.test/{name}"));
        assert_eq!(send_get(&client, &url).await.offers(), [payment["accepted"].clone()], "{name}");
        assert_eq!(send_payment(&client, &url, payment).await.outcome_code(), "200", "{name}");
    }
    assert_eq!(home.get_daily_spend(), "0.03");
    assert_eq!(send_get(&client, &seller.url("seller.test/splits")).await.outcome_code(), "daily_budget_exceeded");
}

#[test]
fn rejects_change_to_any_signed_byte() {
    let payments = load_solana_payments();
    for name in ["v1", "splits"] {
        let bytes = BASE64_STANDARD.decode(payments[name]["payload"]["transaction"].as_str().unwrap()).unwrap();
        // Version 1 has its signatures at the end. The fee payer's signature is first, and is still empty.
        let empty_signature = if name == "v1" { bytes.len() - 128..bytes.len() - 64 } else { 1..65 };
        for index in (0..bytes.len()).filter(|index| !empty_signature.contains(index)) {
            let mut changed = bytes.clone();
            changed[index] ^= 1;
            let payment =
                set_json_pointer(payments[name].clone(), "/payload/transaction", BASE64_STANDARD.encode(changed));
            assert!(decode_payment(&payment).is_err(), "{name}: byte {index}");
        }
    }
}

#[test]
fn offer_and_payment_verdicts_agree_on_random_splits() {
    let mut rng = SeededRng(402);
    let mut admitted_count = 0;
    let mut filtered_count = 0;
    let mut max_size = 0;
    for _ in 0..300 {
        // There may be too many recipients, a duplicate recipient, or a zero amount for the first recipient.
        let transfers: Vec<_> =
            (0..=rng.next_below(11)).map(|_| (create_owner(rng.next_below(100)), rng.next_below(12) * 500)).collect();
        let creates_accounts = rng.next_below(2) == 0;
        let owners = transfers.iter().map(|(owner, _)| *owner);
        let created_owners = if creates_accounts { owners.collect() } else { Vec::new() };
        let transaction = TransactionBuilder { is_sponsored: true, created_owners, transfers, ..Default::default() };
        let offer = create_offer(&transaction);
        let offer_verdict = parse_offer(&offer, &json!(2)).map(|offer| (offer.terms, None));
        let payment_verdict =
            decode_payment(&transaction.build_payment(&offer)).map(|payment| (payment.terms, payment.unpriced_effects));
        assert_eq!(offer_verdict, payment_verdict, "{offer}");

        if offer_verdict.is_ok() {
            admitted_count += 1;
            max_size = max_size.max(transaction.build().len() / 4 * 3);
        } else {
            filtered_count += 1;
        }
    }

    assert!(admitted_count > 50, "{admitted_count} admitted, {filtered_count} withheld");
    assert!(filtered_count > 50, "{admitted_count} admitted, {filtered_count} withheld");
    assert!(max_size > 1232, "no transaction exceeded the size limit of version 0: {max_size}");
}

#[test]
fn rejects_transfers_that_differ_from_offered_splits() {
    let offer = create_offer(&create_transaction(&[9000, 1000]));
    let other_recipient_transfers = vec![(create_owner(0), 9000), (create_owner(5), 1000)];
    for transaction in [
        create_transaction(&[8000, 2000]),
        create_transaction(&[9001, 1000]),
        create_transaction(&[8999, 1000, 1]),
        TransactionBuilder { transfers: other_recipient_transfers, ..create_transaction(&[]) },
    ] {
        assert_eq!(decode_payment(&transaction.build_payment(&offer)).unwrap_err().code, RefusalCode::PaymentAmbiguous);
    }

    // A client that predates splits pays everything to payTo.
    let unsplit = decode_payment(&create_transaction(&[10_000]).build_payment(&offer)).unwrap();
    assert_eq!(unsplit.terms.to_usd().to_string(), "0.01");
}

#[test]
fn v1_payment_takes_splits_from_challenge() {
    let transaction = create_transaction(&[1000, 9000]);
    let offer = parse_offer(&create_offer(&transaction), &json!(1)).unwrap();
    let payload = json!({ "transaction": transaction.build() });
    let payment = json!({ "x402Version": 1, "scheme": "exact", "network": "solana", "payload": payload }).to_string();
    let decoded =
        x402::decode_payment(payment.as_bytes(), &AssetRegistry::default(), std::slice::from_ref(&offer)).unwrap();
    assert_eq!(decoded.terms, offer.terms);
}

#[tokio::test(flavor = "multi_thread")]
async fn pinned_payee_does_not_cover_splits_over_half() {
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(200, true, "goods")).await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    for (amounts, expected) in [(&[10_000][..], "200"), (&[5000, 5000], "200"), (&[4999, 5001], "payee_changed")] {
        let transaction = create_transaction(amounts);
        let payment = transaction.build_payment(&create_offer(&transaction));
        let response = send_payment(&proxy.build_client(), &seller.url("seller.test/"), &payment).await;
        assert_eq!(response.outcome_code(), expected);
    }
}

#[test]
fn fees_and_rent_need_approval_only_when_payer_funds_them() {
    let owner = create_owner(0);
    for (is_sponsored, priority_fee_lamports, created_owners, expected) in [
        (true, 1_000_000, vec![owner], None),
        (false, 100_000, vec![], None),
        (false, 100_001, vec![], Some("also pays a priority fee of up to 100001 lamports")),
        (false, 0, vec![owner], Some("also pays the rent of 1 token account(s) in SOL")),
    ] {
        let transaction = TransactionBuilder {
            is_sponsored,
            priority_fee_lamports,
            created_owners,
            ..create_transaction(&[ATOMIC_UNITS_PER_CENT])
        };
        let payment = decode_payment(&transaction.build_payment(&create_offer(&transaction))).unwrap();
        assert_eq!(payment.unpriced_effects.map(|effects| effects.to_string()).as_deref(), expected);
        assert_eq!(transaction.decode_for_node().unpriced_effects.is_some(), expected.is_some());
    }
}

#[test]
fn rejects_creation_of_unpaid_token_account() {
    let transaction =
        TransactionBuilder { created_owners: vec![create_owner(9)], ..create_transaction(&[ATOMIC_UNITS_PER_CENT]) };
    let refusal = decode_payment(&transaction.build_payment(&create_offer(&transaction))).unwrap_err();
    assert!(refusal.message.contains("creates a token account"), "{refusal}");
}

#[test]
fn prices_split_transaction_for_node_as_sum() {
    let transaction = TransactionBuilder { is_sponsored: false, ..create_transaction(&[30_000, 15_000, 5000]) };
    let payment = transaction.decode_for_node();
    assert_eq!(payment.terms.to_usd().to_string(), "0.05");
    assert_eq!(payment.unpriced_effects, None);
    assert_eq!(payment.terms.pay_to, derive_token_account(create_owner(0)).to_string());
}
