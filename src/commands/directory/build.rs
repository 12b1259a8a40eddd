//! `sentinel directory build`: writes a directory of the providers that were paid.

use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use sentinel_core::{
    directory::{DirectoryFormat, DirectoryProvider, ProviderDirectory},
    host::{Host, HostPattern},
};
use sentinel_ledger::{
    directory_export::{
        OmittedHost, ProviderFilter, ProviderSelection, select_providers, validate_output_directory,
        write_directory_files,
    },
    totals::to_utc_date,
};
use sentinel_util::text::escape_unprintable;
use serde::Serialize;

use crate::cli::{
    args::KeyArgs,
    context::CommandContext,
    output::{format_count, format_table},
};

const KEY_VARIABLE: &str = "SENTINEL_DIRECTORY_KEY";

#[derive(clap::Args)]
#[command(after_help = "It is signed with SENTINEL_DIRECTORY_KEY or --keystore. Without a key there are no badges.")]
pub(crate) struct BuildArgs {
    /// The output directory: a new one, or that of an earlier build
    #[arg(long, value_name = "DIR", default_value = "sentinel-directory")]
    out: PathBuf,
    /// How many days of payments to cover
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..=3660))]
    days: u16,
    /// Omit hosts that were paid fewer times
    #[arg(long, value_name = "N", default_value_t = 1)]
    min_payments: u32,
    /// Omit these hosts and their subdomains
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    exclude: Vec<HostPattern>,
    /// Keep IP addresses, private names, and the hosts in [network.hosts] and allow_private
    #[arg(long)]
    include_private: bool,
    #[command(flatten)]
    key: KeyArgs,
}

/// The result for the owner to review. Only `directory` is written to the files.
#[derive(Serialize)]
struct BuildReport {
    /// The path of the output directory.
    out: String,
    directory: ProviderDirectory,
    /// The hosts that were excluded from `directory`, each with the reason.
    #[serde(rename = "left_out")]
    omitted_hosts: Vec<OmittedHost>,
}

pub(super) fn run(context: &CommandContext, args: BuildArgs) -> Result<()> {
    let policy = context.policy.load_policy()?;
    let signer = args.key.load_signer(KEY_VARIABLE)?;
    let now = Timestamp::now();
    validate_output_directory(&args.out)?;

    let filter = ProviderFilter {
        days: args.days,
        min_payments: args.min_payments,
        excluded_hosts: args.exclude.into(),
        includes_private_hosts: args.include_private,
    };
    let ProviderSelection { providers, omitted_hosts } =
        context.read_ledger(|transaction| select_providers(transaction, &policy, &filter, now))?;
    let issued = to_utc_date(now);
    let serial = context.write_ledger(|transaction| transaction.allocate_directory_serial(issued))?;
    let mut directory = ProviderDirectory {
        format: DirectoryFormat::Directory,
        issued,
        serial,
        days: args.days,
        providers,
        signer: None,
        signature: None,
    };

    let badges = signer.map(|signer| directory.sign(&signer)).unwrap_or_default();
    write_directory_files(&args.out, &directory, &badges)?;
    context.print_report(&BuildReport { out: args.out.display().to_string(), directory, omitted_hosts }, format_report)
}

fn format_report(BuildReport { out, directory, omitted_hosts }: &BuildReport) -> String {
    let format_host = |domain: &Host, testnet| format!("{domain}{}", if testnet { " (testnet)" } else { "" });
    let build_row = |provider: &DirectoryProvider| {
        vec![
            format_host(&provider.domain, provider.testnet),
            provider.score.to_string(),
            format!("{}%", provider.settled_percent),
            format!("{}%", provider.delivered_percent),
            provider.format_latency(),
            format!("{}+", provider.payments_at_least),
            provider.format_volume(),
        ]
    };
    let mut sections = Vec::new();
    if !directory.providers.is_empty() {
        let header = ["PROVIDER", "SCORE", "SETTLED", "DELIVERED", "LATENCY", "PAYMENTS", "USD"];
        sections.push(format_table(&header, directory.providers.iter().map(build_row)));
    }
    if !omitted_hosts.is_empty() {
        let rows = omitted_hosts.iter().map(|host| vec![format_host(&host.domain, host.testnet), host.reason.into()]);
        sections.push(format_table(&["LEFT OUT", "WHY"], rows));
    }
    let signature_note = match directory.signer {
        Some(signer) => format!("It is signed by {signer}."),
        None => format!("It is not signed, so it has no badges and cannot be imported: set {KEY_VARIABLE}."),
    };
    let providers = format_count(directory.providers.len(), "provider");
    sections.push(format!("Wrote {providers} to {}. Nothing was uploaded.\n{signature_note}", escape_unprintable(out)));
    sections.join("\n\n")
}
