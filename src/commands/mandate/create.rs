//! `sentinel mandate create`: signs and stores a mandate, or prints its typed data for a wallet to sign.

use std::path::PathBuf;

use alloy_primitives::Address;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use sentinel_config::home;
use sentinel_core::{
    eip712,
    mandate::{Mandate, WILDCARD, document::MandateDocument, draft::MandateDraft},
    money::Usd,
    payment::evm::EvmSigner,
    policy::{AgentName, Policy},
    timestamp_arg,
};
use sentinel_proxy::gate::mandates::{MandateSummary, summarize_mandate};
use sentinel_run::setup::find_listed_agent;

use super::format::format_mandate;
use crate::cli::{
    args::KeyArgs,
    context::CommandContext,
    output::{format_time, print_line, print_stderr},
};

const KEY_VARIABLE: &str = "SENTINEL_MANDATE_KEY";

#[derive(clap::Args)]
pub(crate) struct CreateArgs {
    /// The maximum total spend under the mandate
    #[arg(long, value_name = "USD")]
    cap: Usd,
    /// The maximum for one payment [default: the cap]
    #[arg(long, value_name = "USD")]
    max_per_request: Option<Usd>,
    /// The host patterns that it covers, or * for all
    #[arg(long, required = true, value_delimiter = ',', value_name = "HOST,...")]
    domains: Vec<String>,
    /// The validity period, in days
    #[arg(long, default_value = "7", value_parser = clap::value_parser!(u64).range(1..=3650))]
    days: u64,
    /// The agent that it is for; needed once the policy lists agents
    #[arg(long, value_name = "NAME")]
    agent: Option<AgentName>,
    /// Only services that your own catalog has in these categories
    #[arg(long, default_value = WILDCARD, value_delimiter = ',', value_name = "NAME,...")]
    categories: Vec<String>,
    /// Only these addresses
    #[arg(long, default_value = WILDCARD, value_delimiter = ',', value_name = "ADDRESS,...")]
    payees: Vec<String>,
    /// Only this network, such as base or eip155:8453
    #[arg(long, default_value = WILDCARD)]
    network: String,
    /// When it begins, in UTC [default: now]
    #[arg(long, value_name = "TIME", value_parser = timestamp_arg::parse_since)]
    not_before: Option<Timestamp>,
    /// Also write it to this file, for another home or a Sentinel-Mandate header
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
}

pub(super) fn run(context: &CommandContext, policy: &Policy, args: CreateArgs) -> Result<()> {
    find_listed_agent(policy, args.agent.as_ref())?;
    let draft = MandateDraft {
        agent: args.agent.unwrap_or_default(),
        domains: &args.domains,
        categories: &args.categories,
        payees: &args.payees,
        network: &args.network,
        cap: args.cap,
        max_per_request: args.max_per_request,
        not_before: args.not_before.unwrap_or_else(Timestamp::now),
        validity_days: args.days,
    };
    let message = draft.build_message(&policy.assets)?;
    let signer = args.key.load_signer(KEY_VARIABLE)?;
    let mandate = Mandate::new(message.clone(), signer.as_ref().map_or(Address::ZERO, EvmSigner::address))?;
    ensure!(mandate.expiry > Timestamp::now(), "it would have expired already, at {} UTC", format_time(mandate.expiry));
    let policy_limit = policy.payments.max_per_request;
    if args.max_per_request > Some(policy_limit) {
        print_stderr(&format!("warning: payments.max_per_request still blocks any payment above {policy_limit} USD"));
    }

    let signature = signer.map(|signer| eip712::sign_message(&signer, &message).into());
    let document = MandateDocument { signature, message };
    let typed_data = format!("{:#}", document.to_typed_data());
    if let Some(path) = &args.out {
        home::replace_atomically(path, format!("{typed_data}\n").as_bytes(), home::PRIVATE_FILE_MODE)?;
    }
    if document.signature.is_none() {
        print_stderr(&format!(
            "There is no key in {KEY_VARIABLE} or --keystore, so this is typed data for a wallet to sign.\n\
             Save it, and then run: sentinel mandate add FILE --signature 0x..."
        ));
        return print_line(&typed_data);
    }

    let summary = context.write_ledger(|transaction| {
        transaction.add_mandate(&mandate)?;
        summarize_mandate(transaction, policy, &mandate, Timestamp::now())
    })?;
    context.print_report(&MandateSummary { header: Some(document.to_header_value()), ..summary }, format_mandate)
}
