//! `sentinel attest`: creates, verifies and publishes bundles of payments and work receipts.

mod create;
mod misplaced_options;
mod post;
mod prove;
mod verify;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context as _, Result};
use sentinel_config::ResolvedConfig;
use sentinel_core::{
    attest::{BundleTotals, eas::VerifiedAttestation},
    policy::SecretUrl,
};
use sentinel_ledger::bundle::{BundleError, DocumentSummary, FileItem, hash_file, hash_work_receipt};
use sentinel_net::attestation::AttestationNode;
use sentinel_util::text::escape_unprintable;
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    error::Failure,
    output::{format_count, format_labeled_values, format_time},
    runtime::{block_on, create_upstream_client},
};

const KEY_VARIABLE: &str = "SENTINEL_ATTEST_KEY";

#[derive(clap::Args)]
#[command(
    after_help = "With no command, this creates a bundle. It is signed if SENTINEL_ATTEST_KEY or --keystore is set."
)]
pub(crate) struct AttestArgs {
    #[command(flatten)]
    _option_check: misplaced_options::MisplacedOptionCheck,
    #[command(subcommand)]
    command: Option<Box<AttestCommand>>,
    #[command(flatten)]
    create: Box<create::CreateArgs>,
}

#[derive(clap::Subcommand)]
enum AttestCommand {
    /// Check a bundle or a proof; exits with 4 if it does not verify
    Verify(verify::VerifyArgs),
    /// Create a proof that one item is in a bundle, without revealing the other items
    Prove(prove::ProveArgs),
    /// Record a bundle's root with the Ethereum Attestation Service; sends nothing without --broadcast
    Post(post::PostArgs),
}

pub(crate) fn run(context: &CommandContext, args: AttestArgs) -> Result<ExitCode> {
    let result = match args.command.as_deref() {
        None => create::run(context, &args.create),
        Some(AttestCommand::Verify(args)) => verify::run(context, args),
        Some(AttestCommand::Prove(args)) => prove::run(context, args),
        Some(AttestCommand::Post(args)) => post::run(context, args),
    };
    let Err(error) = result else { return Ok(ExitCode::SUCCESS) };
    let Some(BundleError::Verification(reason)) = error.downcast_ref() else { return Err(error) };
    let reason = reason.to_string();
    context.print_report(&json!({ "verified": false, "reason": reason }), |_| {
        format!("NOT VERIFIED: {}.", escape_unprintable(&reason))
    })?;
    Ok(Failure::Unverified.into())
}

#[derive(clap::Args)]
pub(crate) struct FileArgs {
    /// Work receipts to cover, as JSON; whitespace and key order are ignored
    #[arg(long, visible_alias = "receipt", value_name = "FILE", num_args = 1..)]
    work_receipt: Vec<PathBuf>,
    /// Other files to cover, byte for byte
    #[arg(long, value_name = "FILE", num_args = 1..)]
    file: Vec<PathBuf>,
}

impl FileArgs {
    fn hash_files(&self) -> Result<Vec<FileItem>, BundleError> {
        let receipts = self.work_receipt.iter().map(|path| hash_work_receipt(path));
        receipts.chain(self.file.iter().map(|path| hash_file(path))).collect()
    }
}

/// The chains to which a bundle can be posted.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(crate) enum EasNetwork {
    #[default]
    #[value(alias = "eip155:84532", alias = "84532")]
    BaseSepolia,
    #[value(alias = "eip155:8453", alias = "8453")]
    Base,
}

impl EasNetwork {
    pub(crate) fn chain_id(self) -> u64 {
        match self {
            Self::BaseSepolia => 84532,
            Self::Base => 8453,
        }
    }

    pub(crate) fn to_caip2(self) -> String {
        format!("eip155:{}", self.chain_id())
    }
}

/// The policy's JSON-RPC node for one chain.
struct ConfiguredNode {
    network: EasNetwork,
    url: SecretUrl,
    config: ResolvedConfig,
}

impl ConfiguredNode {
    fn load(context: &CommandContext, network: EasNetwork) -> Result<Self> {
        let config = context.policy.load_config()?;
        let network_id = network.to_caip2();
        let url = config.policy.rpc.find_node(&network_id).and_then(|node| node.url.clone()).with_context(|| {
            format!(
                "no RPC node is configured: add \"{network_id}\" = \"URL\" under [rpc] in {}",
                context.policy.path.display()
            )
        })?;
        Ok(Self { network, url, config })
    }

    /// Runs `operation` against the node, and blocks until it finishes.
    fn call<T, E: Into<anyhow::Error>>(
        &self,
        operation: impl AsyncFnOnce(AttestationNode<'_>) -> Result<T, E>,
    ) -> Result<T> {
        block_on(async {
            let upstream = create_upstream_client(&self.config);
            operation(AttestationNode { upstream: &upstream, url: &self.url, chain_id: self.network.chain_id() }).await
        })
    }
}

fn format_summary(summary: &DocumentSummary) -> String {
    let header = &summary.header;
    let period = match (header.since.map(format_time), header.until.map(format_time)) {
        (None, None) => "all time".to_owned(),
        (Some(since), None) => format!("from {since} UTC"),
        (None, Some(until)) => format!("before {until} UTC"),
        (Some(since), Some(until)) => format!("from {since} UTC, before {until} UTC"),
    };
    format_labeled_values([
        ("items", summary.totals.as_ref().map_or(header.item_count.to_string(), format_totals)),
        ("period", period),
        ("made", format!("{} UTC", format_time(header.created_at))),
        ("Merkle root", header.merkle_root.to_string()),
        ("bundle hash", summary.bundle_hash.to_string()),
        ("signer", header.signer.map_or("none".to_owned(), |signer| signer.to_string())),
    ])
}

fn format_totals(totals: &BundleTotals) -> String {
    let BundleTotals { payments, x402_receipts, .. } = totals;
    format!(
        "{} ({} USD), {} ({} USD), {}, {}",
        format_count(payments.count, "payment"),
        payments.usd,
        format_count(x402_receipts.count, "x402 receipt"),
        x402_receipts.usd,
        format_count(totals.work_receipts, "work receipt"),
        format_count(totals.files, "file"),
    )
}

pub(crate) fn format_attestation(
    VerifiedAttestation { uid, attester, attested_at, uri }: &VerifiedAttestation,
) -> String {
    let values = [
        ("attestation", uid.to_string()),
        ("attester", attester.to_string()),
        ("attested", format!("{} UTC", format_time(*attested_at))),
        ("uri", uri.clone()),
    ];
    format_labeled_values(values.into_iter().filter(|(_, value)| !value.is_empty()))
}
