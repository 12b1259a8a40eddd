//! `sentinel attest post`: records a bundle's root with the Ethereum Attestation Service.

use std::path::PathBuf;

use alloy_primitives::{Address, B256, U256, utils::parse_ether};
use anyhow::{Context as _, Result};
use sentinel_core::{
    attest::{BundleHeader, eas, eas::EasContractCall},
    payment::evm::EvmSigner,
};
use sentinel_ledger::bundle::read_document;
use sentinel_net::{
    attestation::ConfirmedAttestation,
    clients::eas::{GasPayer, PostedAttestation},
};
use serde::Serialize;

use super::{ConfiguredNode, EasNetwork, KEY_VARIABLE, format_attestation};
use crate::cli::{args::KeyArgs, context::CommandContext, output::format_labeled_values};

const MAX_URI_BYTES: usize = 512;

#[derive(clap::Args)]
pub(crate) struct PostArgs {
    /// The bundle
    bundle: PathBuf,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    broadcast_args: BroadcastArgs,
}

#[derive(clap::Args)]
pub(crate) struct BroadcastArgs {
    /// Post the bundle's hash, root and count to EAS, through the node under [rpc]; the key pays the gas
    #[arg(long)]
    broadcast: bool,
    /// The chain to post to
    #[arg(long, value_enum, default_value_t)]
    network: EasNetwork,
    /// The bundle's location, which is published with the attestation
    #[arg(long, value_parser = parse_public_uri)]
    uri: Option<String>,
    /// The maximum gas cost of one transaction
    #[arg(long, value_name = "ETH", default_value = "0.005", value_parser = parse_ether_amount)]
    max_fee: U256,
}

/// The calls that `--broadcast` would send.
#[derive(Serialize)]
struct DryRunReport {
    broadcast: bool,
    network: String,
    from: Option<Address>,
    schema: &'static str,
    schema_uid: B256,
    bundle_hash: B256,
    merkle_root: B256,
    item_count: u64,
    uri: String,
    /// The call that registers the schema. It is sent first, and only if the schema is absent.
    register: EasContractCall,
    /// The call that creates the attestation.
    attest: EasContractCall,
}

/// The attestation that `--broadcast` posted.
#[derive(Serialize)]
pub(super) struct BroadcastReport {
    broadcast: bool,
    network: String,
    schema_uid: B256,
    bundle_hash: B256,
    #[serde(flatten)]
    confirmed: ConfirmedAttestation,
}

pub(super) fn run(context: &CommandContext, args: &PostArgs) -> Result<()> {
    let signer = args.key.load_signer(KEY_VARIABLE)?;
    let broadcaster = args.broadcast_args.create_broadcaster(context, signer.as_ref())?;
    let header = read_document(&args.bundle, None, |_, _| {})?.header;
    if let Some(broadcaster) = broadcaster {
        return context.print_report(&broadcaster.post_bundle(&header)?, BroadcastReport::format);
    }

    let uri = args.broadcast_args.uri();
    let report = DryRunReport {
        broadcast: false,
        network: args.broadcast_args.network.to_caip2(),
        from: signer.as_ref().map(EvmSigner::address),
        schema: eas::ATTESTATION_SCHEMA,
        schema_uid: eas::compute_schema_uid(),
        bundle_hash: header.compute_hash(),
        merkle_root: header.merkle_root,
        item_count: header.item_count,
        uri: uri.into(),
        register: eas::build_registration_call(),
        attest: eas::build_attestation_call(&header, uri),
    };
    context.print_report(&report, DryRunReport::format)
}

impl BroadcastArgs {
    /// Returns `None` without `--broadcast`. Call it first, so that a missing key or node fails before any work.
    pub(super) fn create_broadcaster<'a>(
        &'a self,
        context: &CommandContext,
        signer: Option<&'a EvmSigner>,
    ) -> Result<Option<Broadcaster<'a>>> {
        if !self.broadcast {
            return Ok(None);
        }
        let signer =
            signer.with_context(|| format!("--broadcast needs a key: set {KEY_VARIABLE} or give --keystore"))?;
        Ok(Some(Broadcaster { args: self, signer, node: ConfiguredNode::load(context, self.network)? }))
    }

    fn uri(&self) -> &str {
        self.uri.as_deref().unwrap_or_default()
    }
}

/// The options, key and node with which a bundle is posted.
pub(super) struct Broadcaster<'a> {
    args: &'a BroadcastArgs,
    signer: &'a EvmSigner,
    node: ConfiguredNode,
}

impl Broadcaster<'_> {
    pub(super) fn post_bundle(&self, header: &BundleHeader) -> Result<BroadcastReport> {
        let payer = GasPayer { signer: self.signer, max_fee_wei: self.args.max_fee };
        let confirmed = self.node.call(async |node| node.post_attestation(header, self.args.uri(), &payer).await)?;
        Ok(BroadcastReport {
            broadcast: true,
            network: self.args.network.to_caip2(),
            schema_uid: eas::compute_schema_uid(),
            bundle_hash: header.compute_hash(),
            confirmed,
        })
    }
}

impl BroadcastReport {
    pub(crate) fn format(&self) -> String {
        let PostedAttestation { schema_transaction, transaction, block } = &self.confirmed.transactions;
        let registered = schema_transaction.map(|hash| format!("Registered the schema in transaction {hash}.\n"));
        format!(
            "{}Posted to {} in transaction {transaction}, block {block}, and read back.\n\n{}",
            registered.unwrap_or_default(),
            self.network,
            format_attestation(&self.confirmed.attestation)
        )
    }
}

impl DryRunReport {
    fn format(&self) -> String {
        let values = format_labeled_values([
            ("network", self.network.clone()),
            ("from", self.from.map_or(format!("no key yet: set {KEY_VARIABLE}"), |from| from.to_string())),
            ("schema", self.schema.into()),
            ("schema UID", self.schema_uid.to_string()),
            ("bundle hash", self.bundle_hash.to_string()),
            ("Merkle root", self.merkle_root.to_string()),
            ("items", self.item_count.to_string()),
            ("uri", if self.uri.is_empty() { "none".into() } else { self.uri.clone() }),
        ]);
        let format_call = |EasContractCall { to, data }: &EasContractCall| format!("to {to}:\n{data}");
        let register = format_call(&self.register);
        let attest = format_call(&self.attest);
        format!(
            "Nothing was sent. --broadcast would send these calls, with a value of zero and the node's nonce and fees.\n\n\
             {values}\n\nOnly if the schema is not registered yet, {register}\n\nThe attestation, {attest}"
        )
    }
}

/// Rejects the parts of a URL that often hold a secret, because the chain publishes it permanently.
fn parse_public_uri(text: &str) -> Result<String, &'static str> {
    let url = match url::Url::parse(text) {
        Ok(url) if text.len() <= MAX_URI_BYTES => url,
        _ => return Err("give a URI of at most 512 bytes, such as https://example.com/bundle.json or ipfs://CID"),
    };
    if url.query().is_some() || url.password().is_some() || !url.username().is_empty() {
        return Err("the URI is published permanently, so omit the query, the user name and the password");
    }
    Ok(text.trim().to_owned())
}

/// Parses a decimal amount of ether, and returns it in wei.
fn parse_ether_amount(text: &str) -> Result<U256, &'static str> {
    const MAX_AMOUNT_BYTES: usize = 32;
    const MESSAGE: &str = "give an amount of ether, such as 0.005";
    if !text.starts_with(|first: char| first.is_ascii_digit()) || text.len() > MAX_AMOUNT_BYTES || !text.is_ascii() {
        return Err(MESSAGE);
    }
    parse_ether(text).map_err(|_| MESSAGE)
}
