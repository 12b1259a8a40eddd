//! `sentinel attest` without a subcommand: creates a bundle, and optionally posts it.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::ArgGroup;
use jiff::Timestamp;
use sentinel_core::{attest::BundleTimeRange, timestamp_arg};
use sentinel_ledger::bundle::{
    BundleFile, BundleSpec, DocumentSummary, create_default_bundle_path, round_up_to_millisecond,
};
use sentinel_util::text::escape_unprintable;
use serde::Serialize;

use super::{
    FileArgs, KEY_VARIABLE, format_summary,
    post::{BroadcastArgs, BroadcastReport},
};
use crate::cli::{args::KeyArgs, context::CommandContext};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("terms").args(["network", "uri", "max_fee"]).multiple(true).requires("broadcast"))]
pub(crate) struct CreateArgs {
    /// Cover payments from this UTC date or time, or from a duration ago such as 7d [default: the first]
    #[arg(long, value_name = "WHEN", value_parser = timestamp_arg::parse_since)]
    since: Option<Timestamp>,
    /// Up to this time, or to the end of this date [default: the last]
    #[arg(long, value_name = "WHEN", value_parser = timestamp_arg::parse_until)]
    until: Option<Timestamp>,
    #[command(flatten)]
    files: FileArgs,
    /// Where to write the bundle [default: a new file under attestations in the home directory]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
    #[command(flatten)]
    broadcast_args: BroadcastArgs,
}

#[derive(Serialize)]
struct CreateReport {
    path: String,
    #[serde(flatten)]
    summary: DocumentSummary,
    /// The on-chain attestation of the bundle, if `--broadcast` was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    post: Option<BroadcastReport>,
}

pub(super) fn run(context: &CommandContext, args: &CreateArgs) -> Result<()> {
    let time_range = BundleTimeRange {
        since: args.since.map(round_up_to_millisecond),
        until: args.until.map(round_up_to_millisecond),
    };
    if let (Some(since), Some(until)) = (time_range.since, time_range.until) {
        ensure!(since < until, "--since must be before --until");
    }
    let signer = args.key.load_signer(KEY_VARIABLE)?;
    let files = args.files.hash_files()?;
    let broadcaster = args.broadcast_args.create_broadcaster(context, signer.as_ref())?;
    let path = match &args.out {
        Some(path) => path.clone(),
        None => create_default_bundle_path(&context.home)?,
    };

    let mut bundle_file = BundleFile::create(&path)?;
    let spec = BundleSpec { time_range, files, signer: signer.as_ref() };
    let summary = context.read_ledger(|transaction| bundle_file.write_contents(transaction, spec))??;
    bundle_file.persist()?;

    let post = broadcaster
        .map(|broadcaster| broadcaster.post_bundle(&summary.header))
        .transpose()
        .map_err(|error| anyhow!("the bundle is in {}, but posting it failed: {error:#}", path.display()))?;
    context.print_report(&CreateReport { path: path.display().to_string(), summary, post }, format_report)
}

fn format_report(report: &CreateReport) -> String {
    let footer = match (&report.post, report.summary.header.signer) {
        (Some(post), _) => format!("\n\n{}", post.format()),
        (None, None) => format!("\n\nIt is not signed. To sign a bundle, set {KEY_VARIABLE} or give --keystore."),
        (None, Some(_)) => String::new(),
    };
    format!("Wrote {}\n\n{}{footer}", escape_unprintable(&report.path), format_summary(&report.summary))
}
